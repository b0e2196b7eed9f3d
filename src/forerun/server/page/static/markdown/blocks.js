// Splits lines of Markdown into blocks: CommonMark's, less HTML and link definitions, and GitHub's tables.
// A line is read a bounded number of times at each level of nesting, so the time is linear.

/** Quotes and lists nested deeper than this, and tables wider than this, stay text. */
const MAX_DEPTH = 12;
const MAX_COLUMNS = 64;

const FENCE = /^( {0,3})(`{3,}|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:([-+*])|(\d{1,9})([.)]))(?: {1,4}(?! )|[ \t]|$)/;

const isBlank = (line) => line.trim() === "";
const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const untab = (line) => line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length));
const isRule = (line) => indentOf(line) < 4 && /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replace(/[ \t]/g, ""));

function fenceOf(line) {
  const found = FENCE.exec(line);
  const info = found && line.slice(found[0].length).trim();
  if (!found || (found[2][0] === "`" && info.includes("`"))) return null;
  return { indent: found[1].length, marks: found[2], info };
}

function itemOf(line) {
  const found = !isRule(line) && ITEM.exec(line);
  if (!found) return null;
  const [{ length: width }, { length: indent }, bullet, number, delimiter] = found;
  return { width, indent, marker: bullet ?? delimiter, first: number && Number(number), text: line.slice(width) };
}

function interruptsParagraph(line) {
  const item = itemOf(line);
  if (item) return !isBlank(item.text) && (item.first ?? 1) === 1;
  return isBlank(line) || fenceOf(line) || HEADING.test(line) || QUOTE.test(line) || isRule(line);
}

/** Whether a line without its quote mark or indent still belongs to the paragraph that ends `inner`. */
const continuesLazily = (inner, line) =>
  !isBlank(inner.at(-1)) && !fenceOf(inner.at(-1)) && !interruptsParagraph(line) && !itemOf(line);

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (cells[0] === "") cells.shift();
  if (cells.at(-1) === "") cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** The columns' alignments, if a table starts at this line. */
function columnsAt(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("-") || itemOf(lines[at + 1])) return null;
  const rules = cellsOf(lines[at + 1]);
  if (rules.length > MAX_COLUMNS || rules.length !== cellsOf(lines[at]).length) return null;
  if (!rules.every((rule) => /^:?-+:?$/.test(rule))) return null;
  return rules.map((rule) => (rule.endsWith(":") ? (rule.startsWith(":") ? "center" : "right") : undefined));
}

// Each reader returns the block that starts at `start`, with the line after it as `end`, or else null.

function readFenced(lines, start) {
  const fence = fenceOf(lines[start]);
  if (!fence) return null;
  const code = [];
  let end = start + 1;
  while (end < lines.length) {
    const closing = fenceOf(lines[end++]);
    if (closing?.marks.startsWith(fence.marks) && !closing.info) break;
    code.push(dedent(lines[end - 1], fence.indent));
  }
  return { kind: "code", language: fence.info.split(/\s/, 1)[0], text: code.join("\n"), end };
}

function readIndented(lines, start) {
  let end = start;
  for (let at = start; at < lines.length; at++) {
    if (isBlank(lines[at])) continue;
    if (indentOf(untab(lines[at])) < 4) break;
    end = at + 1;
  }
  const code = lines.slice(start, end).map((line) => (line[0] === "\t" ? line.slice(1) : dedent(line, 4)));
  return end > start ? { kind: "code", language: "", text: code.join("\n"), end } : null;
}

function readHeading(lines, start) {
  const found = HEADING.exec(lines[start]);
  if (!found) return null;
  const text = lines[start].slice(found[0].length).trim().replace(/(?:^| )#+$/, "").trim();
  return { kind: "heading", level: found[1].length, text, end: start + 1 };
}

const readRule = (lines, start) => (isRule(lines[start]) ? { kind: "rule", end: start + 1 } : null);

function readQuote(lines, start, depth) {
  if (depth >= MAX_DEPTH || !QUOTE.test(lines[start])) return null;
  const inner = [];
  let end = start;
  for (; end < lines.length && (QUOTE.test(lines[end]) || continuesLazily(inner, lines[end])); end++) {
    inner.push(lines[end].replace(QUOTE, ""));
  }
  return { kind: "quote", blocks: parseBlocks(inner, depth + 1), end };
}

function readList(lines, start, depth) {
  const head = depth < MAX_DEPTH && itemOf(lines[start]);
  if (!head) return null;
  const items = [];
  let end = start;
  for (let item = head; item?.marker === head.marker; item = end < lines.length && itemOf(lines[end])) {
    const inner = [item.text];
    let width = item.width;
    for (end++; end < lines.length; end++) {
      const line = indentOf(lines[end]) ? lines[end] : untab(lines[end]);
      const indent = indentOf(line);
      // Models often indent by two under a number, where CommonMark wants three.
      if (!isBlank(line) && indent >= item.indent + 2) width = Math.min(width, indent);
      if (!isBlank(line) && indent < width && !continuesLazily(inner, line)) break;
      inner.push(dedent(line, width));
    }
    items.push(parseBlocks(inner, depth + 1));
  }
  return { kind: "list", first: head.first, items, end };
}

function readTable(lines, start) {
  const columns = columnsAt(lines, start);
  if (!columns) return null;
  const rows = [];
  let end = start + 2;
  for (; end < lines.length && !interruptsParagraph(lines[end]); end++) {
    const cells = cellsOf(lines[end]);
    if (cells.length > columns.length) cells.push(cells.splice(columns.length - 1).join(" | "));
    rows.push(cells);
  }
  return { kind: "table", columns, header: cellsOf(lines[start]), rows, end };
}

function readParagraph(lines, start) {
  const textUpTo = (end) => lines.slice(start, end).map((line) => line.trim()).join("\n");
  let end = start + 1;
  for (; end < lines.length; end++) {
    if (indentOf(lines[end]) < 4 && /^(?:={2,}|-{2,})$/.test(lines[end].trim())) {
      return { kind: "heading", level: lines[end].includes("=") ? 1 : 2, text: textUpTo(end), end: end + 1 };
    }
    if (interruptsParagraph(lines[end]) || columnsAt(lines, end)) break;
  }
  return { kind: "paragraph", text: textUpTo(end), end };
}

const READERS = [readIndented, readFenced, readHeading, readRule, readQuote, readList, readTable, readParagraph];

/** Each block has its `kind`, and its first line as `start`. */
export function parseBlocks(lines, depth = 0) {
  const blocks = [];
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    let block = null;
    for (const read of READERS) block ??= read(lines, start, depth);
    blocks.push({ ...block, start });
    start = block.end;
  }
  return blocks;
}
