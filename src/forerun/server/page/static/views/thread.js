// The shown branch of the conversation. It follows a growing reply, unless the user has scrolled up.

import { branch } from "../conversation.js";
import { byId } from "../dom.js";
import { announce } from "../notices.js";
import { QuestionView } from "./question.js";
import { verdictOf } from "./replay.js";
import { ReplyView, noteOn } from "./reply.js";

const NEAR_END_PX = 48;

export class ThreadView {
  #chat;
  #settings;
  #views = new WeakMap(); // by message
  #shown = {};
  #frame = null;

  constructor(chat, settings) {
    this.#chat = chat;
    this.#settings = settings;
    chat.addEventListener("change", () => this.#draw());
    settings.addEventListener("change", () => this.#draw());
    chat.addEventListener("progress", () => {
      this.#frame ??= requestAnimationFrame(() => {
        this.#frame = null;
        if (chat.run) this.#following(() => this.#viewOf(chat.run.reply).update());
      });
    });
    // A screen reader hears a reply once, whole, and not token by token.
    chat.addEventListener("finish", ({ detail: { reply, output } }) => {
      const text = this.#viewOf(reply).node.querySelector(":scope > .markdown:not([hidden])")?.innerText;
      const note = noteOn(reply, settings.contextOf(reply.model));
      announce(output === reply ? `${text ?? reply.content} ${note}` : verdictOf(reply));
    });
  }

  get isEditing() {
    return Boolean(byId("thread").querySelector(".editor"));
  }

  #viewOf(message) {
    if (!this.#views.has(message)) {
      const View = message.role === "user" ? QuestionView : ReplyView;
      this.#views.set(message, new View(this.#chat, message, this.#settings));
    }
    return this.#views.get(message);
  }

  #draw() {
    const { id, messages, title } = this.#chat.conversation;
    const thread = byId("thread");
    const isNew = id !== this.#shown.id || messages.length !== this.#shown.length;
    this.#shown = { id, length: messages.length };
    byId("welcome").hidden = messages.length > 0;
    byId("title").textContent = title || "New chat";
    document.title = title ? `${title} · Forerun` : "Forerun";
    this.#following(() => {
      const views = branch(this.#chat.conversation).map((message) => this.#viewOf(message));
      const kept = views.filter((view) => view.node.parentNode === thread).length;
      while (thread.children.length > kept) thread.lastChild.remove();
      for (const view of views.slice(kept)) thread.append(view.node);
      for (const view of views) view.update();
    }, isNew);
  }

  #following(change, always = false) {
    const scroller = byId("scroller");
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
    change();
    if (atEnd || always) scroller.scrollTop = scroller.scrollHeight;
  }
}
