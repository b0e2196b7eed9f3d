// Buttons that copy.

import { element, icon, iconButton } from "./dom.js";
import { announce, notify, withdraw } from "./notices.js";

const CONFIRM_MS = 1500;

/** A page that is reached by plain HTTP from another machine has no `navigator.clipboard`. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const focused = document.activeElement;
  const holder = element("textarea", { class: "unseen", readonly: "" }, text);
  document.body.append(holder);
  holder.select();
  const copied = document.execCommand("copy");
  holder.remove();
  focused.focus();
  if (!copied) throw new Error("the copy was refused");
}

export function copyButton(label, getText) {
  const node = iconButton("copy", label, async () => {
    withdraw("clipboard");
    try {
      await copy(getText());
    } catch {
      notify("clipboard", "The browser did not allow the copy. Select the text and copy it yourself.");
      return;
    }
    announce("Copied.");
    node.replaceChildren(icon("check"));
    setTimeout(() => node.replaceChildren(icon("copy")), CONFIRM_MS);
  });
  return node;
}
