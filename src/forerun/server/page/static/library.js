// The user's conversations: those in the database, and those that this tab could not put there.

import { checkReadable } from "./conversation.js";
import * as database from "./database.js";
import { notify, withdraw } from "./notices.js";

const CAUSES = {
  QuotaExceededError: "The browser’s storage is full, so new messages are not saved. Export them, or delete old chats.",
  VersionError: "A newer version of Forerun keeps its conversations here, so this page cannot read or save any.",
};
const BLOCKED = "The browser blocks this page’s storage, so conversations last only until you reload. Export them.";

function report(error) {
  notify("storage", CAUSES[error.name] ?? BLOCKED);
  return [];
}

/** Dispatches `change` when the list may differ, and `elsewhere` with the id of what another tab changed. */
class Library extends EventTarget {
  #unsaved = new Set();
  #deleted = new WeakSet();
  #writes = Promise.resolve();
  #otherTabs = new BroadcastChannel("forerun");
  #failing = false;

  constructor() {
    super();
    this.#otherTabs.onmessage = ({ data: id }) => {
      this.dispatchEvent(new CustomEvent("elsewhere", { detail: id }));
      this.dispatchEvent(new Event("change"));
    };
  }

  /** Whether leaving the page would lose something that the storage refused. */
  get atRisk() {
    return this.#failing && this.#unsaved.size > 0;
  }

  /** Newest first. */
  async list() {
    return this.#withUnsaved(await database.list().catch(report));
  }

  async all() {
    return this.#withUnsaved(await database.readAll().catch(report));
  }

  /** Undefined if there is none. Throws if it cannot be shown. */
  async get(id) {
    const found = this.#findUnsaved(id) ?? (await database.read(id).catch((error) => void report(error)));
    if (found) checkReadable(found);
    return found;
  }

  /** Writes go one at a time, since each must know the revision that the one before it left. */
  save(conversation) {
    if (this.#deleted.has(conversation)) return;
    this.#unsaved.add(conversation);
    this.#writes = this.#writes.then(() => this.#write(conversation));
  }

  /** `open` is this tab's copy, if it has one, which a late save must not bring back. */
  async remove(id, open = this.#findUnsaved(id)) {
    if (open) this.#deleted.add(open);
    this.#unsaved.delete(open);
    this.#writes = this.#writes.then(() => database.erase(id)).catch(report);
    await this.#writes;
    this.#changed(id);
    for (const conversation of this.#unsaved) this.save(conversation); // there may be room now
  }

  async #write(conversation) {
    if (this.#deleted.has(conversation)) return;
    try {
      const written = await database.write(conversation);
      if (written.id !== conversation.id) {
        notify("copy", "Another tab changed this conversation too, so this tab’s version is now a separate one.");
      }
      Object.assign(conversation, written);
      this.#unsaved.delete(conversation);
      if (!this.#unsaved.size) {
        this.#failing = false;
        withdraw("storage");
      }
    } catch (error) {
      if (!this.#deleted.has(conversation)) this.#unsaved.add(conversation);
      this.#failing = true;
      report(error);
    }
    this.#changed(conversation.id);
  }

  #changed(id) {
    this.#otherTabs.postMessage(id);
    this.dispatchEvent(new Event("change"));
  }

  #findUnsaved(id) {
    return [...this.#unsaved].find((conversation) => conversation.id === id);
  }

  #withUnsaved(stored) {
    const latest = new Map([...stored, ...this.#unsaved].map((each) => [each.id, each]));
    return [...latest.values()].sort((a, b) => b.updated - a.updated);
  }
}

export const library = new Library();
