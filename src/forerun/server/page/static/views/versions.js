// Steps between a message's edits or retries.

import { versionsOf } from "../conversation.js";
import { element, iconButton } from "../dom.js";

export class VersionsView {
  #chat;
  #message;
  #place = element("span");
  #previous = iconButton("previous", "Previous version", () => this.#step(-1));
  #next = iconButton("next", "Next version", () => this.#step(1));
  node = element("span", { class: "versions" }, [this.#previous, this.#place, this.#next]);

  constructor(chat, message) {
    this.#chat = chat;
    this.#message = message;
  }

  update() {
    const versions = versionsOf(this.#chat.conversation, this.#message);
    const index = versions.indexOf(this.#message);
    this.node.hidden = versions.length < 2;
    this.#place.textContent = `${index + 1} of ${versions.length}`;
    this.#previous.disabled = Boolean(this.#chat.run) || index === 0;
    this.#next.disabled = Boolean(this.#chat.run) || index === versions.length - 1;
  }

  /** The whole message is replaced, so the focus moves to the same button of its successor. */
  #step(by) {
    const article = this.node.closest("article");
    const thread = article.parentNode;
    const position = [...thread.children].indexOf(article);
    const versions = versionsOf(this.#chat.conversation, this.#message);
    this.#chat.turnTo(versions[versions.indexOf(this.#message) + by]);
    const buttons = [...thread.children[position].querySelectorAll(".versions button:enabled")];
    buttons.at(by < 0 ? 0 : -1).focus();
  }
}
