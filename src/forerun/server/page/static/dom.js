// Builds nodes. Strings only ever become text nodes, here and in the rest of the page.

export const byId = (id) => document.getElementById(id);

/** `children` is a node, a string, or an array of them in which null and false are skipped. */
export function element(tag, attributes = {}, children = []) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) node.setAttribute(name, value);
  }
  for (const child of Array.isArray(children) ? children : [children]) {
    if (child) node.append(child);
  }
  return node;
}

const ICONS = {
  check: "m5 12.5 4.5 4.5L19 7.5",
  close: "m6 6 12 12M18 6 6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11m-4.5-4 4.5 4.5 4.5-4.5M5 20h14",
  edit: "m4 20 1-4.5L16.5 4 20 7.5 8.5 19zM14 6.5l3.5 3.5",
  highlighter: "m8 12 8-8 4.5 4.5-8 8zm0 0-1 3.5L4.5 18H9l3.5-1.5M4 21h16",
  menu: "M4 7h16M4 12h16M4 17h16",
  next: "m10 6 6 6-6 6",
  play: "M7 5v14l12-7z",
  plus: "M12 5v14M5 12h14",
  previous: "m14 6-6 6 6 6",
  retry: "M19.5 13A7.5 7.5 0 1 1 18 7.5L20 10m0-5.5V10h-5.5",
  send: "M12 19V5m-6 6 6-6 6 6",
  sliders: "M4 8h9m4 0h3M4 16h3m4 0h9M13 5.5v5M11 13.5v5",
  stop: "M7 7h10v10H7z",
  trash: "M4 7h16M9 7V4h6v3M6.5 7l1 13h9l1-13",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

export function button(children, onClick, attributes = {}) {
  const node = element("button", { type: "button", ...attributes }, children);
  node.addEventListener("click", onClick);
  return node;
}

export function iconButton(name, label, onClick) {
  return button(icon(name), onClick, { "aria-label": label, title: label });
}

/** Makes `parent`'s children, from `current` on, equal to `wanted`. Nodes that stay keep focus and selection. */
export function patch(parent, wanted, current = parent.firstChild) {
  for (const node of wanted) {
    const next = current?.nextSibling;
    if (!current) {
      parent.append(node);
    } else if (current instanceof Text && node instanceof Text) {
      if (node.data.startsWith(current.data)) current.appendData(node.data.slice(current.length));
      else current.data = node.data;
    } else if (current.cloneNode().isEqualNode(node.cloneNode())) {
      patch(current, [...node.childNodes]);
    } else {
      current.replaceWith(node);
    }
    current = next;
  }
  while (current) {
    const next = current.nextSibling;
    current.remove();
    current = next;
  }
}

const LONG_WORD = 1000;

/** Chromium takes quadratic time to wrap an endless word with kerning or ligatures. `from` skips old text. */
export function guardWrapping(node, text, from = 0) {
  const words = text.slice(Math.max(0, from - LONG_WORD)).split(/[ \n]/);
  if (words.some((word) => word.length >= LONG_WORD)) node.classList.add("unbroken");
}

/** Opens a dialog that holds a form, and resolves to whether the form was submitted. */
export function ask(dialog) {
  return new Promise((resolve) => {
    const finish = (submitted) => {
      dialog.close();
      resolve(submitted);
    };
    dialog.querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      finish(true);
    };
    dialog.querySelector("[data-closes]").onclick = () => finish(false);
    dialog.onclose = () => dialog.open || resolve(false); // the event may be late, from an earlier opening
    dialog.showModal();
  });
}
