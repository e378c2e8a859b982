// A form for the fields that the server describes. It submits strings, which the server parses as the declared types.

import { h, setChildren } from "./dom.js";

let errorCount = 0; // makes the ids of error elements unique

function renderControl({ name, control, required, default: defaultValue, choices }) {
  const attributes = { name, required, placeholder: defaultValue || (control === "json" ? "JSON" : null) };
  if (control === "choice") {
    const emptyOption = h("option", { value: "" }, defaultValue ? `${defaultValue} (default)` : "");
    const options = choices.map((choice) => h("option", { value: choice }, choice));
    return h("select", attributes, emptyOption, options);
  }
  if (control === "number") return h("input", { ...attributes, inputmode: "decimal" });
  if (control === "password") return h("input", { ...attributes, type: "password", autocomplete: "off" });
  return h(control === "json" ? "textarea.code" : "textarea", { ...attributes, rows: 2 });
}

/** Returns the reasons in a validation `message` that start with the path of the field `name`. */
function selectFieldReasons(message, name) {
  const reasons = message.split(/[:;] (?=`)/);
  return reasons.filter((reason) => ["`", ".", "["].some((suffix) => reason.startsWith(`\`${name}${suffix}`)));
}

/**
 * Returns a form that passes its values, by field name, to `onSubmit`, and shows the error if that rejects.
 * With a `draftKey`, typed values are kept in this tab until they are submitted, and replace `initialValues`.
 */
export function renderForm(fields, submitLabel, onSubmit, { draftKey, initialValues = {}, extraButtons } = {}) {
  const controls = fields.map(renderControl);
  const fieldErrors = fields.map(() => h("small.field-error", { id: `error-${++errorCount}`, role: "alert" }));
  const errorNotice = h("p.notice.failed", { role: "alert", hidden: true });
  const submitButton = h("button.primary", submitLabel);
  const readValues = () => Object.fromEntries(fields.map(({ name }, index) => [name, controls[index].value]));
  const storageKey = `draft ${draftKey}`;
  const values = new Map(Object.entries((draftKey && JSON.parse(sessionStorage.getItem(storageKey))) ?? initialValues));
  for (const [index, { name }] of fields.entries()) {
    controls[index].value = values.get(name) ?? "";
    controls[index].setAttribute("aria-describedby", fieldErrors[index].id);
  }

  function showError(message) {
    for (const [index, { name }] of fields.entries()) {
      const text = selectFieldReasons(message, name).join("; ");
      setChildren(fieldErrors[index], text);
      controls[index].ariaInvalid = String(Boolean(text));
    }
    const invalidControl = controls.find((control) => control.ariaInvalid === "true");
    setChildren(errorNotice, message).hidden = !message || Boolean(invalidControl);
    invalidControl?.focus();
  }

  function oninput() {
    if (draftKey) sessionStorage.setItem(storageKey, JSON.stringify(readValues()));
  }

  async function onsubmit(event) {
    event.preventDefault();
    submitButton.disabled = true;
    showError("");
    try {
      await onSubmit(readValues());
      sessionStorage.removeItem(storageKey);
    } catch (error) {
      showError(error.message);
    }
    submitButton.disabled = false;
  }

  function renderField({ name, type, required, description }, index) {
    const hint = [type, !required && "optional"].filter(Boolean).join(", ");
    const caption = h("span", h("b", name), h("small", hint));
    const label = h("label", caption, controls[index], description && h("small", description));
    return h("div", label, fieldErrors[index]);
  }

  const actions = h("div.actions", submitButton, extraButtons);
  return h("form.fields", { onsubmit, oninput }, fields.map(renderField), errorNotice, actions);
}
