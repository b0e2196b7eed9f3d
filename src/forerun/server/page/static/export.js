// Hands conversations to the user as files.

import { VERSION, branch } from "./conversation.js";
import { element } from "./dom.js";

const DOWNLOAD_START_MS = 60_000;

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_START_MS);
}

/** The branch that is shown, to read. */
export function exportMarkdown(conversation) {
  const parts = [`# ${conversation.title}`];
  let system = "";
  const messages = branch(conversation);
  messages.forEach((message, index) => {
    const inForce = (message.settings ?? messages[index + 1]?.settings)?.system;
    if (inForce && inForce !== system) parts.push("## System", inForce);
    system = inForce;
    parts.push(`## ${message.role === "user" ? "You" : (message.model ?? "Model")}`);
    if (message.reasoning) parts.push(message.reasoning.replace(/^/gm, "> "));
    parts.push(message.content);
  });
  const name = conversation.title.toLowerCase().match(/[\p{L}\p{N}]+/gu)?.slice(0, 6).join("-") ?? "chat";
  download(`${name}.md`, "text/markdown", `${parts.join("\n\n")}\n`);
}

/** Everything, as it is stored. */
export function exportJson(conversations) {
  const file = { format: "forerun-conversations", version: VERSION, conversations };
  download("forerun-conversations.json", "application/json", JSON.stringify(file));
}
