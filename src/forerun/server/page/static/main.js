// Starts the page. The address's fragment names the conversation that is shown.

import { Chat } from "./chat.js";
import { branch } from "./conversation.js";
import { icon } from "./dom.js";
import { library } from "./library.js";
import { Settings } from "./settings.js";
import { bindComposer, focusComposer } from "./views/composer.js";
import { bindSidebar } from "./views/sidebar.js";
import { ThreadView } from "./views/thread.js";

for (const node of document.querySelectorAll("[data-icon]")) node.prepend(icon(node.dataset.icon));

const settings = new Settings();
const chat = new Chat(settings);
const thread = new ThreadView(chat, settings);
bindComposer(chat, settings);
bindSidebar(chat);

let opening = 0;

async function openFromAddress() {
  opening++;
  await chat.open(location.hash.slice(1));
  opening--;
  settings.adopt(branch(chat.conversation).at(-1)?.settings);
  updateAddress();
}

/** A conversation gets its address with its first message, and another if it parts from another tab's. */
function updateAddress() {
  const { id, messages } = chat.conversation;
  const fragment = messages.length ? `#${id}` : "";
  if (!opening && fragment !== location.hash) history.replaceState(null, "", location.pathname + fragment);
}

addEventListener("popstate", openFromAddress); // unlike `hashchange`, it comes before any other event can
chat.addEventListener("change", updateAddress);
library.addEventListener("change", updateAddress);
library.addEventListener("elsewhere", ({ detail: id }) => {
  if (id === chat.conversation.id && !opening && !chat.run && !thread.isEditing) chat.open(id);
});
chat.addEventListener("finish", ({ detail: { output } }) => {
  if (!output.error) settings.loadModels(); // a model that has just been loaded now has a known context
});
document.addEventListener("visibilitychange", () => chat.saveRunning());
addEventListener("beforeunload", (event) => {
  chat.saveRunning();
  if (library.atRisk) event.preventDefault();
});

focusComposer();
await Promise.all([openFromAddress(), settings.loadModels()]);
