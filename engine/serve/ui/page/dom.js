// DOM construction. Strings always become text nodes, so a run's data is never parsed as markup.

// Control and invisible characters, which could hide or reorder text that a user is asked to approve.
const UNSAFE_CHARACTER = /[[\p{Cc}\p{Cf}\p{Default_Ignorable_Code_Point}\p{Zl}\p{Zp}]--[\t\n\r]]|\r(?!\n)/v;
// Sequences in which such a character has a visible effect: an emoji, and a joiner in an Arabic or Indic word.
const VISIBLE_SEQUENCE = /(?=[^\0-\x7f]|.\ufe0f)\p{RGI_Emoji}|[[\u0600-\u0dff]&&[\p{L}\p{M}]][\u200c\u200d](?=[\u0600-\u0dff])/v;
const ESCAPE_PATTERN = new RegExp(`(${VISIBLE_SEQUENCE.source})|${UNSAFE_CHARACTER.source}`, "gv");
const TOAST_DURATION_MS = 5000;

function escapeCharacter(character) {
  const digits = character.codePointAt(0).toString(16);
  return digits.length > 4 ? `\\u{${digits}}` : `\\u${digits.padStart(4, "0")}`;
}

function escapeText(text) {
  if (!UNSAFE_CHARACTER.test(text)) return text;
  return text.replace(ESCAPE_PATTERN, (match, visibleSequence) => visibleSequence ?? escapeCharacter(match));
}

const toSafeChild = (child) => (child instanceof Node ? child : escapeText(`${child}`));

/** Replaces the children of `element`, and returns it. Arrays are flattened, and falsy values except 0 are skipped. */
export function setChildren(element, ...children) {
  const present = children.flat(Infinity).filter((child) => child || child === 0);
  element.replaceChildren(...present.map(toSafeChild));
  return element;
}

const createElementFactory =
  (createElement) =>
  (selector, ...children) => {
    const [tag, ...classes] = selector.split(".");
    const element = createElement(tag);
    const attributes = children[0]?.constructor === Object ? children.shift() : {};
    for (const [name, value] of Object.entries(attributes)) {
      if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
      else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
    }
    element.classList.add(...classes.filter(Boolean));
    return setChildren(element, children);
  };

/** Hyperscript: `h("a.big", {href, onclick}, "text", child)`. The attributes are optional. */
export const h = createElementFactory((tag) => document.createElement(tag));
export const svg = createElementFactory((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));

/** Renders one child of `parent` per item. The child of an unchanged item is reused, and keeps its focus and input. */
export function reconcileChildren(parent, items, renderItem) {
  const previous = new Map([...parent.children].map((child) => [child.renderKey, child]));
  const children = items.map((item) => {
    const renderKey = JSON.stringify(item);
    return previous.get(renderKey) ?? Object.assign(renderItem(item), { renderKey });
  });
  for (const child of previous.values()) if (!children.includes(child)) child.remove();
  for (const [index, child] of children.entries())
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index]);
}

let toastTimer;
export function showToast(message) {
  const toast = setChildren(document.getElementById("toast"), message);
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), TOAST_DURATION_MS);
}

/** Returns a button that is disabled while `action` runs, and shows a toast if it rejects. */
export function renderButton(label, action, className = "") {
  async function onclick() {
    element.disabled = true;
    await action().catch((error) => showToast(error.message));
    element.disabled = false;
  }
  const element = h(`button.${className}`, { type: "button", onclick }, label);
  return element;
}

export async function copyToClipboard(text, description) {
  try {
    await navigator.clipboard.writeText(text);
    showToast(`Copied ${description}.`);
  } catch {
    // The clipboard API is available only in a secure context.
    const closeForm = h("form", { method: "dialog" }, h("button", "Close"));
    const textArea = Object.assign(h("textarea.code", { readonly: true, rows: 20 }), { value: text });
    const dialog = h("dialog", { onclose: () => dialog.remove() }, textArea, closeForm);
    document.body.append(dialog);
    dialog.showModal();
    dialog.firstChild.select();
  }
}

export const renderBadge = (status, text = status) => h(`span.badge.${status}`, text);

export const renderPanel = (title, ...content) => h("section.panel", h("header", h("h2", title)), content);

/** `options` is an array of `[value, text]` pairs. */
export function renderSelect(label, options, selectedValue, onChange) {
  const items = options.map(([value, text]) => h("option", { value, selected: value === selectedValue }, text));
  return h("select", { "aria-label": label, onchange: (event) => onChange(event.target.value) }, items);
}

export function renderValues(values) {
  const renderValue = ({ name, text, is_json: isJson }) =>
    h("div.value", name && h("span.name", name), h(isJson ? "pre.code" : "pre", text));
  return h("div.values", values.map(renderValue));
}
