// The list of conversations. On a narrow screen it is a drawer.

import { ask, byId, element, iconButton } from "../dom.js";
import { exportJson, exportMarkdown } from "../export.js";
import { library } from "../library.js";
import { focusComposer } from "./composer.js";

function setDrawer(open) {
  if (open === byId("sidebar").classList.contains("open")) return;
  byId("sidebar").classList.toggle("open", open);
  byId("open-sidebar").setAttribute("aria-expanded", open);
  document.querySelector("main").inert = open;
  byId(open ? "new-chat" : "open-sidebar").focus();
}

function entry(chat, { id, title }) {
  const current = id === chat.conversation.id ? "page" : undefined;
  const link = element("a", { href: `#${id}`, title, dir: "auto", "aria-current": current }, title);
  link.addEventListener("click", () => {
    setDrawer(false);
    focusComposer();
  });
  const remove = iconButton("trash", `Delete “${title}”`, async () => {
    byId("delete-name").textContent = title;
    if (!(await ask(byId("delete")))) return;
    await chat.remove(id);
    byId("new-chat").focus();
  });
  return element("li", {}, [link, remove]);
}

export function bindSidebar(chat) {
  byId("open-sidebar").addEventListener("click", () => setDrawer(true));
  for (const id of ["close-sidebar", "scrim"]) byId(id).addEventListener("click", () => setDrawer(false));
  byId("sidebar").addEventListener("keydown", (event) => event.key === "Escape" && setDrawer(false));
  addEventListener("resize", () => byId("close-sidebar").offsetParent || setDrawer(false));
  byId("new-chat").addEventListener("click", () => {
    location.hash = "";
    setDrawer(false);
    focusComposer();
  });
  byId("export-one").addEventListener("click", () => exportMarkdown(chat.conversation));
  byId("export-all").addEventListener("click", async () => exportJson(await library.all()));

  let drawn = "";
  async function draw() {
    const listed = (await library.list()).map(({ id, title }) => ({ id, title }));
    byId("export-one").disabled = !chat.conversation.messages.length;
    byId("export-all").disabled = !listed.length;
    const wanted = JSON.stringify([chat.conversation.id, listed]);
    if (wanted === drawn) return; // a running reply is saved often, and must not take the focus from the list
    drawn = wanted;
    byId("conversations").replaceChildren(...listed.map((each) => entry(chat, each)));
  }
  chat.addEventListener("change", draw);
  library.addEventListener("change", draw);
}
