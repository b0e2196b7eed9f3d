// The model picker, the settings dialog and the drafter switch.

import { listModels, serverSettings } from "./api.js";
import { ask, byId, element, patch } from "./dom.js";
import { notify, withdraw } from "./notices.js";
import { inBrowser } from "./preferences.js";

/** Dispatches `change` when the models or the way to show replies have changed. */
export class Settings extends EventTarget {
  /** For the next reply: the `model`, the `system` prompt, and `sampling` under the API's names. */
  current;
  showsDrafters = inBrowser.get("drafters") === true;
  #models = [];
  #form = byId("settings").querySelector("form");
  #samplingFields = [...this.#form.querySelectorAll("[type=number], [name=reasoning_effort]")];

  constructor() {
    super();
    byId("model").addEventListener("change", ({ target }) => this.#choose({ model: target.value }));
    byId("open-settings").addEventListener("click", () => this.#edit());
    byId("show-drafters").addEventListener("click", () => {
      inBrowser.set("drafters", (this.showsDrafters = !this.showsDrafters));
      this.#draw();
    });
    this.adopt();
  }

  contextOf(name) {
    return this.#models.find((model) => model.id === name)?.context_length;
  }

  /** Takes a conversation's settings, or else those that the user chose last. */
  adopt(settings = inBrowser.get("settings")) {
    this.current = { model: "", system: "", sampling: {}, ...settings };
    this.#draw();
  }

  async loadModels() {
    try {
      this.#models = await listModels();
      if (this.#models.length) withdraw("server");
      else notify("server", "The server has no model to chat with. Fetch one with “forerun pull”.", this.#again);
    } catch (error) {
      notify("server", error.message, this.#again);
    }
    this.#draw();
  }

  #again = { label: "Try again", run: () => this.loadModels() };

  #choose(changes) {
    Object.assign(this.current, changes);
    inBrowser.set("settings", this.current);
    this.#draw();
  }

  #draw() {
    const names = this.#models.map((model) => model.id);
    if (names.length && !names.includes(this.current.model)) [this.current.model] = names;
    patch(byId("model"), names.map((name) => element("option", { value: name }, name)));
    byId("model").value = this.current.model;
    byId("model").disabled = !names.length;
    byId("show-drafters").setAttribute("aria-pressed", this.showsDrafters);
    document.documentElement.dataset.theme = inBrowser.get("theme") ?? "";
    this.dispatchEvent(new Event("change"));
  }

  async #edit() {
    const { system, theme } = this.#form.elements;
    system.value = this.current.system;
    theme.value = document.documentElement.dataset.theme;
    for (const field of this.#samplingFields) field.value = this.current.sampling[field.name] ?? "";
    this.#showDefaults();
    if (!(await ask(byId("settings")))) return;
    const filled = this.#samplingFields.filter((field) => field.value !== "");
    const sampling = filled.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]);
    inBrowser.set("theme", theme.value);
    this.#choose({ system: system.value, sampling: Object.fromEntries(sampling) });
  }

  /** They are only hints, so the dialog works without them. */
  async #showDefaults() {
    const defaults = await serverSettings().catch(() => ({}));
    for (const field of this.#form.querySelectorAll("input, textarea")) {
      field.placeholder = defaults[field.name] ?? field.placeholder;
    }
  }
}
