// Talks to the server that served the page, and to nothing else.

import { ask, byId } from "./dom.js";
import { inBrowser, inTab } from "./preferences.js";

/** The server sends a heartbeat every 10 seconds, so a stream that is silent for this long is dead. */
const SILENCE_MS = 60_000;

export class ServerError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

const storedKey = () => inTab.get("key") ?? inBrowser.get("key");
let keyQuestion = null;

/** Resolves to whether the user gave a key. Requests that are refused together share one dialog. */
function askForKey() {
  keyQuestion ??= (async () => {
    const form = byId("key").querySelector("form");
    byId("key-hint").textContent = storedKey()
      ? "The server refused that key."
      : "It is the one that the server was given with --api-key.";
    const given = await ask(byId("key"));
    if (given) {
      const key = form.elements.key.value.trim();
      inTab.set("key", key);
      inBrowser.set("key", form.elements.remember.checked ? key : null);
    }
    form.elements.key.value = "";
    keyQuestion = null;
    return given;
  })();
  return keyQuestion;
}

async function request(path, { body, signal } = {}) {
  for (;;) {
    const headers = body ? { "content-type": "application/json" } : {};
    if (storedKey()) {
      // A header's characters are bytes, and the server expects them to be UTF-8.
      headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(storedKey()))}`;
    }
    const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
    const response = await fetch(path, options).catch(() => {
      throw new ServerError("The server cannot be reached. Check that it is still running.", "unreachable");
    });
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey())) continue;
    const { error } = await response.json().catch(() => ({}));
    throw refusal(error ?? { message: `status ${response.status}` });
  }
}

const refusal = ({ message, code }) => new ServerError(`The server said: ${message}`, code);

/** The models that can chat, with the default one first. */
export async function listModels() {
  const { data } = await (await request("v1/models")).json();
  return data.filter((model) => !model.embedding);
}

export async function serverSettings() {
  return (await (await request("v1/settings")).json()).settings;
}

/** Yields the chunks of a chat completion, and throws if the stream breaks off before its end. */
export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true }, trace: true };
  const response = await request("v1/chat/completions", { body: streamed, signal });
  for await (const line of lines(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw refusal(chunk.error);
    yield chunk;
  }
  throw new ServerError("The connection to the server was lost before the reply ended.", "unreachable");
}

/** Ends when the connection does, for whatever reason. */
async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const hangUp = () => reader.cancel().catch(() => {});
  let partial = "";
  try {
    for (;;) {
      const watchdog = setTimeout(hangUp, SILENCE_MS);
      const { done, value } = await reader.read().catch(() => ({ done: true }));
      clearTimeout(watchdog);
      if (done) return;
      const whole = value.split("\n");
      whole[0] = partial + whole[0];
      partial = whole.pop();
      yield* whole;
    }
  } finally {
    hangUp();
  }
}
