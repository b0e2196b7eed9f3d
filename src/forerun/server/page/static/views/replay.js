// A reply beside its replay without speculation: whether the text is the same, and both speeds.

import { element } from "../dom.js";
import { isWhole } from "../generation.js";
import * as format from "./format.js";

const textOf = ({ reasoning, content }) => (reasoning && content ? `${reasoning}\n\n${content}` : reasoning + content);
const isSame = (reply, replay) => textOf(reply) === textOf(replay) && reply.tokens === replay.tokens;

/** What a replay that is no longer running has shown. */
export function verdictOf(reply) {
  const { replay } = reply;
  if (!isWhole(replay)) return replay.error?.message ?? "The replay was stopped.";
  if (replay.model !== reply.model) return `${reply.model} is no longer served, so ${replay.model} answered instead.`;
  if (!isSame(reply, replay)) {
    return "The text differs. The server’s settings, device or model file may have changed since the reply.";
  }
  const same = `The same text, in the same ${format.tokens(reply.tokens)}.`;
  if (!reply.pieces.some(([, drafter]) => drafter)) return `${same} No drafter guessed any of them.`;
  if (!reply.speed || !replay.speed) return same;
  return `${same} Speculation ran at ${(reply.speed / replay.speed).toFixed(1)}× the speed.`;
}

class Bar {
  #fill = element("span");
  #figure = element("span", { class: "figure" });

  constructor(label, kind) {
    const track = element("span", { class: `bar ${kind}` }, this.#fill);
    this.nodes = [element("span", {}, label), track, this.#figure];
  }

  update(speed, fastest) {
    this.#fill.style.width = `${speed ? (100 * speed) / fastest : 0}%`;
    this.#figure.textContent = speed ? format.speed(speed) : "–";
  }
}

export class ReplayView {
  #verdict = element("p", { class: "verdict" });
  #bars = [new Bar("With speculation", "with"), new Bar("Without", "without")];
  #text = new Text();
  #box = element("div", { class: "replayed", tabindex: 0, dir: "auto" }, this.#text);
  #details = element("details", {}, [element("summary", {}, "The replay’s text"), this.#box]);
  #running = false;
  node = element("section", { class: "replay", "aria-label": "Replay" }, [
    this.#verdict,
    element("div", { class: "bars" }, this.#bars.flatMap((bar) => bar.nodes)),
    this.#details,
  ]);

  update(reply, running) {
    const { replay } = reply;
    const same = isWhole(replay) && isSame(reply, replay);
    this.#verdict.textContent = running ? "Replaying with the same seed and no drafter…" : verdictOf(reply);
    this.#verdict.classList.toggle("same", same);
    const speeds = [reply.speed, replay.speed];
    this.#bars.forEach((bar, index) => bar.update(speeds[index], Math.max(...speeds)));
    if (running !== this.#running) {
      this.#running = running;
      this.#details.open = !same;
      this.#text.data = "";
    }
    this.#text.appendData(textOf(replay).slice(this.#text.length));
    if (running) this.#box.scrollTop = this.#box.scrollHeight;
  }
}
