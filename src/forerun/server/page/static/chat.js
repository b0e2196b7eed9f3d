// What the user can do to conversations. A reply goes on while another conversation is shown.

import { add, newConversation, newOutput, newQuestion, newReply, turnTo } from "./conversation.js";
import { generate, replayRequest, replyRequest } from "./generation.js";
import { library } from "./library.js";
import { notify, withdraw } from "./notices.js";

/** A reload loses at most this much of a running reply. */
const SAVE_GAP_MS = 500;

/** Dispatches `change` when the shown conversation needs drawing, `progress` when only its running reply does,
 * and `finish` with the reply whose stream or replay has ended. */
export class Chat extends EventTarget {
  conversation = newConversation();
  #runs = new Map(); // by conversation
  #openings = 0;
  #settings;

  constructor(settings) {
    super();
    this.#settings = settings;
  }

  /** The shown conversation's `{reply, output}` that is being written. `output` is the reply or its replay. */
  get run() {
    return this.#runs.get(this.conversation);
  }

  /** Without an id, a new conversation. */
  async open(id) {
    const opening = ++this.#openings;
    let found;
    withdraw("open");
    try {
      found = id && (this.#running(id) ?? (await library.get(id)));
      if (id && !found) notify("open", "That conversation is not in this browser, or has been deleted.");
    } catch (error) {
      notify("open", `That conversation cannot be opened, because ${error.message}. It is left as it is.`);
    }
    if (opening !== this.#openings) return;
    this.conversation = found || newConversation();
    this.#dispatch("change");
  }

  send(text, parent = this.conversation.last) {
    if (this.run) return;
    add(this.conversation, newQuestion(text), parent);
    this.#answer(this.conversation.last);
  }

  edit(question, text) {
    this.send(text, question.parent);
  }

  retry(reply) {
    if (!this.run) this.#answer(reply.parent);
  }

  replay(reply) {
    if (this.run) return;
    reply.replay = newOutput();
    this.#stream(replayRequest(this.conversation, reply), reply, reply.replay);
  }

  stop() {
    this.run?.controller.abort();
  }

  turnTo(message) {
    turnTo(this.conversation, message);
    library.save(this.conversation);
    this.#dispatch("change");
  }

  async remove(id) {
    const open = id === this.conversation.id ? this.conversation : this.#running(id);
    this.#runs.get(open)?.controller.abort();
    if (open === this.conversation) await this.open();
    await library.remove(id, open);
  }

  saveRunning() {
    for (const conversation of this.#runs.keys()) library.save(conversation);
  }

  #running(id) {
    return [...this.#runs.keys()].find((conversation) => conversation.id === id);
  }

  #answer(parent) {
    const reply = newReply(this.#settings.current);
    add(this.conversation, reply, parent);
    this.#stream(replyRequest(this.conversation, reply), reply, reply);
  }

  async #stream(request, reply, output) {
    const { conversation } = this;
    const controller = new AbortController();
    let saving = null;
    this.#openings++; // a conversation that is still being read must not replace this one
    this.#runs.set(conversation, { reply, output, controller });
    conversation.updated = Date.now();
    library.save(conversation);
    this.#dispatch("change");
    await generate(request, output, controller.signal, () => {
      saving ??= setTimeout(() => {
        saving = null;
        library.save(conversation);
      }, SAVE_GAP_MS);
      if (conversation === this.conversation) this.#dispatch("progress");
    });
    clearTimeout(saving);
    if (output !== reply) output.pieces = []; // a replay has no drafter to show
    this.#runs.delete(conversation);
    library.save(conversation);
    if (conversation !== this.conversation) return;
    this.#dispatch("change");
    this.#dispatch("finish", { reply, output });
  }

  #dispatch(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}
