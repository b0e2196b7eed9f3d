// The message box, with its Send and Stop buttons and how full the context is.

import { branch } from "../conversation.js";
import { byId } from "../dom.js";
import { announce } from "../notices.js";
import { inTab } from "../preferences.js";
import { bindEditor, fitHeight, hasKeyboard } from "./editor.js";
import * as format from "./format.js";

/** On a touch screen the focus would raise a keyboard over half of the page. */
export function focusComposer() {
  if (hasKeyboard()) byId("message").focus();
}

export function bindComposer(chat, settings) {
  const [field, send, stop] = ["message", "send", "stop"].map(byId);
  field.value = inTab.get("draft") ?? "";
  addEventListener("pagehide", () => inTab.set("draft", field.value));

  bindEditor(field, (text) => {
    if (chat.run) return announce("A reply is still being written. Press Escape to stop it.");
    field.value = "";
    fitHeight(field);
    chat.send(text);
  });
  for (const example of byId("examples").children) {
    example.addEventListener("click", () => {
      chat.send(example.textContent);
      focusComposer();
    });
  }
  byId("skip").addEventListener("click", () => field.focus());
  stop.addEventListener("click", () => chat.stop());
  addEventListener("keydown", (event) => {
    const meantForOther = event.isComposing || event.target.closest("dialog, .editor, #sidebar.open");
    if (event.key === "Escape" && !meantForOther) chat.stop();
  }, { capture: true });

  function draw() {
    const [shown, other] = chat.run ? [stop, send] : [send, stop];
    if (document.activeElement === other) focusComposer();
    shown.hidden = false;
    other.hidden = true;
    const counted = branch(chat.conversation).findLast((message) => message.promptTokens);
    const context = settings.contextOf(settings.current.model);
    const used = counted && format.whole(counted.promptTokens + counted.tokens);
    byId("context").textContent = counted && context ? `Context: ${used} of ${format.tokens(context)}` : "";
  }
  chat.addEventListener("change", draw);
  settings.addEventListener("change", draw);
}
