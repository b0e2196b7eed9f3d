// Tells the user things: in a bar above the conversation, or only through a screen reader.

import { button, byId, element, iconButton } from "./dom.js";

const shown = new Map();

/** A topic has one notice at a time. `action` is a `{label, run}`. */
export function notify(topic, text, action) {
  if (shown.get(topic)?.firstChild.textContent === text) return;
  withdraw(topic);
  const notice = element("div", { class: "notice" }, [
    element("span", {}, text),
    action && button(action.label, action.run, { class: "outlined" }),
    iconButton("close", "Dismiss", () => notice.remove()),
  ]);
  shown.set(topic, notice);
  byId("notices").append(notice);
}

export function withdraw(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}

export function announce(text) {
  byId("announcer").replaceChildren(element("p", {}, text));
}
