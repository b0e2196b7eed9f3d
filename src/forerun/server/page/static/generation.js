// Fills a reply, or its replay, from the server's stream.

import { streamChat } from "./api.js";
import { promptFor } from "./conversation.js";

export function replyRequest(conversation, reply) {
  const { model, sampling } = reply.settings;
  return { ...sampling, model, messages: promptFor(conversation, reply) };
}

/** The reply's own request again, with its seed and no drafter. */
export function replayRequest(conversation, reply) {
  // A seed too large for JavaScript can only be the server's own setting, which applies again.
  const seed = Number.isSafeInteger(reply.seed) ? reply.seed : undefined;
  return { ...replyRequest(conversation, reply), model: reply.model, seed, speculation: { draft: "none" } };
}

function absorb(output, { model, choices: [choice], trace, speculation, usage }) {
  output.model = model;
  output.content += choice?.delta.content ?? "";
  output.reasoning += choice?.delta.reasoning_content ?? "";
  if (trace) {
    for (const piece of trace.pieces) output.pieces.push(piece);
    output.tokens = trace.tokens;
    if (trace.seconds > 0) output.speed = (trace.tokens - 1) / trace.seconds; // prefill gave the first token
  }
  if (speculation) {
    output.speed = speculation.gen_tps || null;
    output.tokensPerCycle = speculation.tokens_per_cycle;
    output.seed = speculation.seed;
  }
  if (usage) {
    output.tokens = usage.completion_tokens;
    output.promptTokens = usage.prompt_tokens;
  }
}

/** Never throws: however the stream ends, `output` says how, and keeps what had arrived. */
export async function generate(request, output, signal, onProgress) {
  let ending = "stop";
  try {
    for await (const chunk of streamChat(request, signal)) {
      absorb(output, chunk);
      ending = chunk.choices[0]?.finish_reason ?? ending;
      onProgress();
    }
    output.ending = ending;
  } catch (error) {
    output.ending = signal.aborted ? "cancelled" : "error";
    if (!signal.aborted) output.error = { message: error.message, code: error.code };
  }
}

export const isWhole = (output) => output.ending === "stop" || output.ending === "length";
