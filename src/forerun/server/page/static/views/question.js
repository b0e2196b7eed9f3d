// A message of the user's, which is shown as it was typed, and its editor.

import { copyButton } from "../clipboard.js";
import { button, byId, element, guardWrapping, iconButton } from "../dom.js";
import { bindEditor } from "./editor.js";
import { VersionsView } from "./versions.js";

export class QuestionView {
  #chat;
  #question;
  #versions;
  #shown;
  #edit = iconButton("edit", "Edit", () => this.#openEditor());

  constructor(chat, question) {
    this.#chat = chat;
    this.#question = question;
    this.#versions = new VersionsView(chat, question);
    const copy = copyButton("Copy message", () => question.content);
    this.#shown = element("div", { class: "said" }, [
      element("div", { class: "actions" }, [this.#versions.node, copy, this.#edit]),
      element("div", { class: "bubble", dir: "auto" }, question.content),
    ]);
    this.node = element("article", { class: "question" }, [element("h2", { class: "unseen" }, "You"), this.#shown]);
    guardWrapping(this.node, question.content);
  }

  update() {
    this.#versions.update();
    this.#edit.disabled = Boolean(this.#chat.run);
  }

  #openEditor() {
    const field = element("textarea", { "aria-label": "Edit your message", dir: "auto" });
    const close = () => {
      form.replaceWith(this.#shown);
      this.#edit.focus();
    };
    const form = element("form", { class: "editor" }, [
      field,
      element("div", { class: "buttons" }, [
        button("Cancel", close, { class: "outlined" }),
        element("button", { class: "primary" }, "Send edit"),
      ]),
    ]);
    form.addEventListener("keydown", (event) => event.key === "Escape" && close());
    field.value = this.#question.content;
    this.#shown.replaceWith(form);
    bindEditor(field, (text) => {
      if (this.#chat.run) return;
      close();
      this.#chat.edit(this.#question, text);
      byId("message").focus();
    });
    field.focus();
  }
}
