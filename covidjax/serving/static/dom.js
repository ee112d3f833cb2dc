// DOM helpers. All text enters the page as text nodes, never as markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

export function createProbabilityBar(probability) {
  const fill = createElement("span");
  fill.style.width = `${100 * probability}%`;
  return createElement("span", "bar", fill);
}

/** Format a probability in percent, never as 0 or 100. */
export function formatProbability(probability) {
  if (probability < 0.01) return "<1\u202f%";
  return probability > 0.99 ? ">99\u202f%" : `${Math.round(100 * probability)}\u202f%`;
}

export const formatCount = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Split a path into its last component and the two directories above it. */
export function splitName(name) {
  const components = name.split("/");
  return { baseName: components.at(-1), directory: components.slice(-3, -1).join("/") };
}

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

export const isPressed = (id) => getElement(id).getAttribute("aria-pressed") === "true";

export const setPressed = (id, value) => getElement(id).setAttribute("aria-pressed", value);

/** Show `text` in the message bar, or hide the bar if it is empty. */
export function showMessage(text, isError = false) {
  getElement("message-text").textContent = text;
  getElement("message").hidden = !text;
  getElement("message").classList.toggle("error", isError);
}

export const showError = (error) => showMessage(error.message, true);
