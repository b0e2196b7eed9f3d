// A reply: its thoughts, its text or tokens, how it ended, its speed, and what can be done with it.

import { copyButton } from "../clipboard.js";
import { button, byId, element, guardWrapping, icon, iconButton } from "../dom.js";
import { isWhole } from "../generation.js";
import { MarkdownView } from "../markdown/view.js";
import * as format from "./format.js";
import { ReplayView } from "./replay.js";
import { TokensView } from "./tokens.js";
import { VersionsView } from "./versions.js";

/** Why a reply that is no longer running is not all that was asked for, or "". */
export function noteOn(reply, context) {
  const advice = "Start a new chat, edit an earlier message, or restart the server with a larger --ctx.";
  if (reply.error?.code === "context_length_exceeded") {
    return `This conversation no longer fits in the model’s context. ${advice} ${reply.error.message}`;
  }
  if (reply.ending === "length") {
    const full = context && reply.promptTokens + reply.tokens >= context;
    return full ? `The context is full, so the reply ends here. ${advice}` : "The reply reached the token limit.";
  }
  if (reply.ending === "error") return reply.error.message;
  if (reply.ending === "cancelled") return "Stopped.";
  if (reply.ending === null) return "This reply is unfinished: its page was closed, or another tab is writing it.";
  return reply.content ? "" : "The model ended its turn without an answer.";
}

export class ReplyView {
  #chat;
  #reply;
  #settings;
  #versions;
  #guarded = 0;
  #thoughts = new MarkdownView();
  #summary = element("summary");
  #folded = element("details", { class: "thoughts" }, [this.#summary, this.#thoughts.node]);
  #answer = new MarkdownView();
  #tokens = new TokensView();
  #replay = new ReplayView();
  #waiting = element("p", { class: "waiting" }, "Waiting for the model…");
  #note = element("p", { class: "note" });
  #figures = element("span", { class: "figures" });
  #copy = copyButton("Copy reply", () => this.#reply.content);
  #retryButton = iconButton("retry", "Retry", () => {
    this.#chat.retry(this.#reply);
    byId("stop").focus();
  });
  #replayButton = button([icon("play"), "Replay without speculation"], () => this.#chat.replay(this.#reply));

  constructor(chat, reply, settings) {
    this.#chat = chat;
    this.#reply = reply;
    this.#settings = settings;
    this.#versions = new VersionsView(chat, reply);
    const actions = [this.#versions.node, this.#copy, this.#retryButton, this.#replayButton, this.#figures];
    this.node = element("article", { class: "reply" }, [
      element("h2", { class: "unseen" }, "The model"),
      this.#waiting,
      this.#folded,
      this.#answer.node,
      this.#tokens.node,
      this.#note,
      element("div", { class: "actions" }, actions),
      this.#replay.node,
    ]);
    this.#folded.addEventListener("toggle", () => this.update());
  }

  update() {
    const { run } = this.#chat;
    const reply = this.#reply;
    const running = run?.output === reply;
    this.node.setAttribute("aria-busy", running);
    this.#drawText(running);
    this.#drawFigures();

    this.#note.textContent = running ? "" : noteOn(reply, this.#settings.contextOf(reply.model));
    this.#note.hidden = !this.#note.textContent;
    this.#note.classList.toggle("problem", reply.ending === "error");

    this.#versions.update();
    this.#copy.hidden = running || !reply.content;
    this.#retryButton.hidden = running;
    this.#retryButton.disabled = Boolean(run);
    this.#replayButton.hidden = !isWhole(reply);
    this.#replayButton.setAttribute("aria-disabled", Boolean(run)); // `disabled` would drop the focus
    this.#replay.node.hidden = !reply.replay;
    if (reply.replay) this.#replay.update(reply, run?.output === reply.replay);
  }

  /** Only what can be seen is drawn. */
  #drawText(running) {
    const { content, reasoning, pieces } = this.#reply;
    guardWrapping(this.node, reasoning + content, this.#guarded);
    this.#guarded = reasoning.length + content.length;
    const asTokens = this.#settings.showsDrafters && pieces.length > 0;
    this.#waiting.hidden = !running || asTokens || Boolean(content || reasoning);
    this.#tokens.node.hidden = !asTokens;
    this.#answer.node.hidden = asTokens;
    this.#folded.hidden = asTokens || !reasoning;
    this.#summary.textContent = running && !content ? "Thinking…" : "Thoughts";
    if (asTokens) this.#tokens.update(this.#reply);
    else this.#answer.update(content, !running);
    if (this.#folded.open) this.#thoughts.update(reasoning, !running || Boolean(content));
  }

  #drawFigures() {
    const { speed, tokens, tokensPerCycle, model, seed } = this.#reply;
    const rest = [tokens && format.tokens(tokens), tokensPerCycle > 1 && `${tokensPerCycle.toFixed(1)} a cycle`];
    const after = (speed ? " · " : "") + rest.filter(Boolean).join(" · ");
    this.#figures.replaceChildren(element("strong", {}, speed && format.speed(speed)), after);
    this.#figures.title = seed === undefined ? (model ?? "") : `${model}, seed ${seed}`;
  }
}
