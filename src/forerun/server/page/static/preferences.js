// Small values that outlast a reload, one key each, so that a tab overwrites only what it changes.

import { notify } from "./notices.js";

const PREFIX = "forerun.1."; // with the format's version

class Preferences {
  #area;
  #unsaved = new Map();

  /** `area` is a name, since even touching a blocked storage throws. */
  constructor(area) {
    this.#area = area;
  }

  get(name) {
    if (this.#unsaved.has(name)) return this.#unsaved.get(name);
    try {
      return JSON.parse(window[this.#area].getItem(PREFIX + name));
    } catch {
      return null;
    }
  }

  set(name, value) {
    try {
      window[this.#area].setItem(PREFIX + name, JSON.stringify(value));
      this.#unsaved.delete(name);
    } catch {
      this.#unsaved.set(name, value);
      notify("preferences", "The browser’s storage is full or blocked, so settings last only until you reload.");
    }
  }
}

export const inBrowser = new Preferences("localStorage");
export const inTab = new Preferences("sessionStorage");
