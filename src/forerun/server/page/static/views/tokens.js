// A reply as the model wrote it, with each token coloured by the drafter that guessed it.

import { element, patch } from "../dom.js";
import * as format from "./format.js";

const NAMES = new Map([
  ["", "The model alone"],
  ["dspark", "DSpark drafter"],
  ["grammar", "Grammar"],
  ["lookup", "Prompt lookup"],
  ["model", "Draft model"],
  ["mtp", "MTP head"],
]);

/** Lines are laid out in blocks of about this many tokens, so that a new token moves only the last block. */
const BLOCK_TOKENS = 256;

const nameOf = (drafter) => NAMES.get(drafter) ?? drafter;

export class TokensView {
  #text = element("div", { class: "pieces", dir: "auto" }, element("div"));
  #inBlock = 0;
  #legend = element("ul", { class: "legend", "aria-label": "Tokens by drafter" });
  #counts = new Map();
  #drawn = 0;
  #characters = 0;
  node = element("div", { class: "tokens" }, [this.#text, this.#legend]);

  /** `pieces` are `[text, drafter]`, and continue those of the last call. The first ones spell `reasoning`. */
  update({ pieces, reasoning }) {
    for (const [text, drafter] of pieces.slice(this.#drawn)) {
      if (reasoning && this.#characters === reasoning.length) this.#text.append(element("hr"), element("div"));
      this.#characters += text.length;
      this.#text.lastChild.append(element("span", { "data-drafter": drafter, title: nameOf(drafter) }, text));
      if (++this.#inBlock >= BLOCK_TOKENS && text.endsWith("\n")) {
        this.#text.append(element("div"));
        this.#inBlock = 0;
      }
      this.#counts.set(drafter, (this.#counts.get(drafter) ?? 0) + 1);
    }
    this.#drawn = pieces.length;
    const entries = [...this.#counts.keys()].sort().map((drafter) => {
      const share = ` ${format.whole((100 * this.#counts.get(drafter)) / pieces.length)}%`;
      return element("li", {}, [element("span", { "data-drafter": drafter }, nameOf(drafter)), share]);
    });
    patch(this.#legend, entries);
  }
}
