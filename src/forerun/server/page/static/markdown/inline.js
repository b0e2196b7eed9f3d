// Turns the text of a block into nodes, in one pass: code, emphasis and links. HTML stays text.

import { element } from "../dom.js";

/** The most marks that wait for their other half. It bounds both the search for one and the nesting. */
const MAX_OPEN = 16;

const SAFE_SCHEMES = ["http:", "https:", "mailto:"];
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" };

const MARK = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~\n])/,
    /(?<ticks>`+)/,
    /(?<run>\*+|_+|~+)/,
    /(?<opening>!?\[)/,
    /(?<closing>\])/,
    /<(?<bracketed>(?:https?|mailto):[^\s<>]+)>/,
    /(?<bare>\bhttps?:\/\/(?:[^\s<>()[\]`"]|\([^\s<>()[\]]*\))*(?:[^\s<>()[\]`"'.,:;!?*_~]|\([^\s<>()[\]]*\)))/,
    /&(?<entity>amp|lt|gt|quot|apos|nbsp);/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const DESTINATION = /\( ?(?:<([^<>\n]+)>|((?:[^\s()]|\([^\s()]*\))+))(?: "[^"\n]*")? ?\)/y;

/** A link to an absolute address of a safe scheme, or null. Nothing is fetched until it is clicked. */
function link(address, children) {
  let url;
  try {
    url = new URL(address);
  } catch {
    return null;
  }
  if (!SAFE_SCHEMES.includes(url.protocol)) return null;
  return element("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, children);
}

/** For each length, where the runs of that many backticks start, last first. */
function backtickRuns(text) {
  const runs = new Map();
  for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
    if (!runs.has(run.length)) runs.set(run.length, []);
    runs.get(run.length).push(index);
  }
  return runs;
}

/** CommonMark's rule for which side of a word a run of marks is on. */
function sidesOf(mark, before = " ", after = " ") {
  const isSpace = (character) => /\s/.test(character);
  const isPunctuation = (character) => /[\p{P}\p{S}]/u.test(character);
  const leans = (near, far) => !isSpace(near) && (!isPunctuation(near) || isSpace(far) || isPunctuation(far));
  const [left, right] = [leans(after, before), leans(before, after)];
  if (mark !== "_") return { opens: left, closes: right };
  return { opens: left && (!right || isPunctuation(before)), closes: right && (!left || isPunctuation(after)) };
}

class InlineParser {
  #text;
  #at = 0;
  #nodes = [];
  #open = []; // marks that wait, each with its `index` in #nodes, where it stands as text meanwhile
  #backticks;

  constructor(text) {
    this.#text = text;
  }

  parse() {
    for (;;) {
      MARK.lastIndex = this.#at;
      const found = MARK.exec(this.#text);
      this.#nodes.push(this.#text.slice(this.#at, found?.index));
      if (!found) return joinText(this.#nodes);
      this.#at = MARK.lastIndex;
      const { escaped, ticks, run, opening, closing, bracketed, bare, entity } = found.groups;
      if (ticks) this.#code(ticks);
      else if (run) this.#emphasis(run, found.index);
      else if (opening) this.#wait(opening, { mark: "[" });
      else if (closing) this.#link();
      else if (bracketed || bare) this.#nodes.push(link(bracketed ?? bare, bracketed ?? bare) ?? found[0]);
      else this.#nodes.push(escaped ?? ENTITIES[entity]);
    }
  }

  #wait(text, opener) {
    this.#open.push({ ...opener, index: this.#nodes.push(text) - 1 });
    if (this.#open.length > MAX_OPEN) this.#open.shift();
  }

  #code(ticks) {
    const starts = (this.#backticks ??= backtickRuns(this.#text)).get(ticks.length) ?? [];
    while (starts.at(-1) < this.#at) starts.pop();
    if (!starts.length) {
      this.#nodes.push(ticks);
      return;
    }
    const code = this.#text.slice(this.#at, starts.at(-1)).replaceAll("\n", " ");
    const padded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    this.#nodes.push(element("code", {}, padded ? code.slice(1, -1) : code));
    this.#at = starts.at(-1) + ticks.length;
  }

  #emphasis(run, start) {
    const [mark] = run;
    const isMark = mark === "~" ? run.length === 2 : run.length <= 3;
    const { opens, closes } = isMark ? sidesOf(mark, this.#text[start - 1], this.#text[this.#at]) : {};
    // A run that could go either way does not pair one with two, as in `*a**b**c*`.
    const pairs = (opener) => opener.mark === mark && !((opens || opener.closes) && opener.length + run.length === 3);
    let left = run;
    while (closes && left) {
      const place = this.#open.findLastIndex(pairs);
      if (place < 0) break;
      const { index } = this.#open[place];
      const used = Math.min(2, left.length, this.#nodes[index].length);
      const tag = mark === "~" ? "del" : used === 2 ? "strong" : "em";
      this.#nodes.push(element(tag, {}, joinText(this.#nodes.splice(index + 1))));
      this.#nodes[index] = this.#nodes[index].slice(used);
      this.#open.length = this.#nodes[index] ? place + 1 : place;
      left = left.slice(used);
    }
    if (opens && left) this.#wait(left, { mark, closes, length: run.length });
    else this.#nodes.push(left);
  }

  /** An image becomes a link to itself, since loading it would tell its host what the model wrote. */
  #link() {
    const place = this.#open.findLastIndex((opener) => opener.mark === "[");
    DESTINATION.lastIndex = this.#at;
    const found = place >= 0 && DESTINATION.exec(this.#text);
    const anchor = found && link(found[1] ?? found[2], []);
    if (!anchor) {
      if (place >= 0) this.#open.splice(place, 1);
      this.#nodes.push("]");
      return;
    }
    const [opening, ...label] = this.#nodes.splice(this.#open[place].index);
    if (opening === "![") label.unshift(label.some(Boolean) ? "Image: " : "Image");
    for (const node of joinText(label)) anchor.append(node);
    for (const inner of anchor.querySelectorAll("a")) inner.replaceWith(inner.textContent);
    if (!anchor.textContent) anchor.append(anchor.href);
    this.#nodes.push(anchor);
    this.#open.length = place;
    this.#at += found[0].length;
  }
}

function joinText(nodes) {
  const joined = [];
  for (const node of nodes) {
    if (typeof node === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += node;
    else joined.push(node);
  }
  return joined;
}

/** An array of nodes and strings. */
export const parseInline = (text) => new InlineParser(text).parse();
