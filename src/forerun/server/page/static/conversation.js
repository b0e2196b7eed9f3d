// A conversation as it is stored and exported. Its messages form a tree, so that an edit or a retry loses
// nothing: each names its `parent` by index, and `last` is the end of the branch that is shown.

export const VERSION = 1;
const TITLE_LENGTH = 80;

/** `crypto.randomUUID` is missing where the page is reached by plain HTTP. */
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function newConversation() {
  return { version: VERSION, id: newId(), revision: 0, title: "", updated: 0, messages: [], last: null };
}

export const newQuestion = (content) => ({ role: "user", content });

/** What a stream fills in. `ending` stays null until it ends: `stop`, `length`, `cancelled` or `error`. */
export const newOutput = () => ({ content: "", reasoning: "", pieces: [], tokens: 0, speed: null, ending: null });

export const newReply = (settings) => ({ role: "assistant", settings: structuredClone(settings), ...newOutput() });

export function add(conversation, message, parent = conversation.last) {
  message.parent = parent;
  conversation.last = conversation.messages.push(message) - 1;
  conversation.title ||= [...message.content.trim().slice(0, 2 * TITLE_LENGTH).replace(/\s+/g, " ")]
    .slice(0, TITLE_LENGTH)
    .join("");
}

/** The messages from the first one to the one at index `last`. */
export function branch(conversation, last = conversation.last) {
  const found = [];
  for (let at = last; at !== null; at = conversation.messages[at].parent) found.push(conversation.messages[at]);
  return found.reverse();
}

/** A message with its edits or retries, oldest first. */
export const versionsOf = (conversation, message) =>
  conversation.messages.filter((other) => other.parent === message.parent);

/** Turns to the newest branch that goes through `message`. */
export function turnTo(conversation, message) {
  const below = new Set([conversation.messages.indexOf(message)]);
  conversation.messages.forEach((other, index) => below.has(other.parent) && below.add(index));
  conversation.last = [...below].at(-1);
}

/** What the model is shown. Many templates refuse two user messages in a row, as a failed reply would leave. */
export function promptFor(conversation, reply) {
  const turns = reply.settings.system ? [{ role: "system", content: reply.settings.system }] : [];
  for (const { role, content, reasoning } of branch(conversation, reply.parent)) {
    if (!content) continue;
    if (turns.at(-1)?.role === role) turns.at(-1).content += `\n\n${content}`;
    else turns.push({ role, content, reasoning_content: reasoning || undefined });
  }
  return turns;
}

/** Throws, with the reason, unless this page can show the record and write it back whole. */
export function checkReadable(record) {
  if (record.version > VERSION) throw new Error("a newer version of Forerun wrote it");
  const isBefore = (index, end) => index === null || (Number.isInteger(index) && index >= 0 && index < end);
  const isSound = (message, index) =>
    typeof message?.content === "string" &&
    isBefore(message.parent, index) &&
    (message.role === "user" || (Array.isArray(message.pieces) && message.settings?.sampling));
  const { version, messages, last } = record;
  if (!(version === VERSION && Array.isArray(messages) && messages.every(isSound) && isBefore(last, messages.length))) {
    throw new Error("it is damaged");
  }
}
