// The conversations in IndexedDB, whose transactions keep two tabs from overwriting each other.

import { VERSION, newId } from "./conversation.js";

const STORE = "conversations";
let connection = null;

function connect() {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("forerun", VERSION);
    opening.onupgradeneeded = () => {
      opening.result.createObjectStore(STORE, { keyPath: "id" }).createIndex("listing", ["updated", "title"]);
    };
    opening.onerror = () => reject(opening.error);
    opening.onsuccess = () => {
      const database = opening.result;
      database.onclose = database.onversionchange = () => {
        database.close(); // the user cleared the site's data, or a newer page wants to upgrade it
        connection = null;
      };
      resolve(database);
    };
  });
}

/** Resolves, once the transaction is committed, to the `result` of what `work` returned. */
async function transact(mode, work) {
  const transaction = (await (connection ??= connect())).transaction(STORE, mode);
  const outcome = work(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(outcome.result);
    transaction.onabort = () => reject(transaction.error ?? new Error("the transaction was aborted"));
  });
}

export const read = (id) => transact("readonly", (store) => store.get(id));
export const readAll = () => transact("readonly", (store) => store.getAll());
export const erase = (id) => transact("readwrite", (store) => store.delete(id));

/** Each conversation's `id`, `updated` and `title`, without reading its messages. */
export function list() {
  return transact("readonly", (store) => {
    const result = [];
    store.index("listing").openKeyCursor().onsuccess = ({ target: { result: cursor } }) => {
      if (!cursor) return;
      result.push({ id: cursor.primaryKey, updated: cursor.key[0], title: cursor.key[1] });
      cursor.continue();
    };
    return { result };
  });
}

/** Resolves to the new `revision`, and the `id`: a new one if another tab has written under the old one. */
export function write(conversation) {
  return transact("readwrite", (store) => {
    const result = { id: conversation.id, revision: conversation.revision + 1 };
    store.get(conversation.id).onsuccess = ({ target: { result: stored } }) => {
      if (stored && stored.revision !== conversation.revision) result.id = newId();
      store.put({ ...conversation, ...result });
    };
    return { result };
  });
}
