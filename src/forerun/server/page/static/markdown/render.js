// Draws blocks of Markdown.

import { copyButton } from "../clipboard.js";
import { element } from "../dom.js";
import { parseInline } from "./inline.js";
import { PATTERNS } from "./languages.js";

/** The page's own title and each message's author take the first two levels of heading. */
const HEADING_OFFSET = 2;

function highlight(code, language) {
  const pattern = PATTERNS.get(language.toLowerCase());
  const nodes = [];
  let at = 0;
  for (const { 0: text, index, groups } of pattern ? code.matchAll(pattern) : []) {
    const kind = Object.keys(groups).find((name) => groups[name] !== undefined);
    nodes.push(code.slice(at, index), element("span", { class: kind }, text));
    at = index + text.length;
  }
  nodes.push(code.slice(at));
  return nodes;
}

function renderCode({ language, text }) {
  const code = element("code", {}, highlight(text, language));
  // While a reply grows, the button may stay and the code be replaced.
  const copy = copyButton("Copy code", () => copy.closest("figure").querySelector("code").textContent);
  return element("figure", {}, [
    element("figcaption", {}, [element("span", {}, language), copy]),
    element("pre", { tabindex: 0 }, code),
  ]);
}

function renderTable({ columns, header, rows }) {
  const row = (tag, cells) =>
    element("tr", {}, cells.map((cell, index) => element(tag, { class: columns[index] }, parseInline(cell))));
  const body = element("tbody", {}, rows.map((cells) => row("td", cells)));
  const table = element("table", {}, [element("thead", {}, row("th", header)), body]);
  return element("div", { class: "table", tabindex: 0 }, table);
}

function renderList({ first, items }) {
  const children = items.map((blocks) => element("li", {}, blocks.map(renderBlock)));
  return first === undefined ? element("ul", {}, children) : element("ol", { start: first }, children);
}

const RENDERERS = {
  code: renderCode,
  heading: ({ level, text }) => element(`h${Math.min(6, level + HEADING_OFFSET)}`, { dir: "auto" }, parseInline(text)),
  list: renderList,
  paragraph: ({ text }) => element("p", { dir: "auto" }, parseInline(text)),
  quote: ({ blocks }) => element("blockquote", {}, blocks.map(renderBlock)),
  rule: () => element("hr"),
  table: renderTable,
};

export function renderBlock(block) {
  return RENDERERS[block.kind](block);
}
