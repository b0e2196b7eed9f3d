// Shows Markdown that is still growing, in time linear in its final length.
// Blocks that no later text can change are drawn once. The rest, the tail, is drawn again as it grows.

import { element, patch } from "../dom.js";
import { parseBlocks } from "./blocks.js";
import { renderBlock } from "./render.js";

/** A tail longer than this is drawn again only once it has grown by a share. Meanwhile, new text shows plain. */
const SHORT_TAIL = 4096;
const GROWTH = 1 / 16;

export class MarkdownView {
  node = element("div", { class: "markdown" });
  #tail = "";
  #lastSettled = null;
  #seen = 0; // characters of the whole text
  #plain = 0; // characters of the tail that came since it was drawn

  /** `text` continues that of the last call. `ended` says that no more will come. */
  update(text, ended) {
    const fresh = text.slice(this.#seen);
    this.#seen = text.length;
    this.#tail += fresh;
    this.#plain += fresh.length;
    if (!this.#plain) return;
    if (ended || this.#tail.length <= SHORT_TAIL || this.#plain >= GROWTH * this.#tail.length) this.#draw();
    else this.#lastLeaf().append(fresh);
  }

  #draw() {
    const raw = this.#tail.split("\n");
    const lines = raw.map((line) => (line.endsWith("\r") ? line.slice(0, -1) : line));
    const blocks = parseBlocks(lines.at(-1) ? lines : lines.slice(0, -1));
    const first = () => (this.#lastSettled ? this.#lastSettled.nextSibling : this.node.firstChild);
    patch(this.node, blocks.map(renderBlock), first());
    // Two whole lines decide what a block is, and so that the one before it has ended.
    const settled = Math.max(0, blocks.findLastIndex((block) => block.start + 2 < lines.length));
    for (let count = 0; count < settled; count++) this.#lastSettled = first();
    if (settled) this.#tail = raw.slice(blocks[settled].start).join("\n");
    this.#plain = 0;
  }

  #lastLeaf() {
    let leaf = this.node;
    while (leaf.lastElementChild && !leaf.matches("p, code, td")) leaf = leaf.lastElementChild;
    return leaf;
  }
}
