// What the message box and a message's editor share.

/** On a touch screen, Enter is the only way to add a line. */
export const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

export function fitHeight(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}

/** Makes a text area grow with its text, and hands `onSubmit` any text but a blank one. */
export function bindEditor(field, onSubmit) {
  field.addEventListener("input", () => fitHeight(field));
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard()) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
  field.form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (field.value.trim()) onSubmit(field.value);
  });
  fitHeight(field);
}
