// The machine list view and the machine view.

import { buildUrl, getJson, postJson, startPolling } from "./api.js";
import { h, reconcileChildren, renderBadge, renderPanel, showToast } from "./dom.js";
import { renderForm } from "./form.js";
import { formatCount } from "./format.js";
import { createGraph } from "./graph.js";

const POLL_INTERVAL_MS = 1500;

function renderDiagnosticCount(diagnostics) {
  const errorCount = diagnostics.filter(({ severity }) => severity === "error").length;
  if (errorCount) return renderBadge("failed", formatCount(errorCount, "error"));
  if (diagnostics.length) return renderBadge("paused", formatCount(diagnostics.length, "warning"));
  return renderBadge("done", "no errors");
}

const renderTile = ({ file, display_path: displayPath, name, description, diagnostics }) =>
  h(
    "a.panel.tile",
    { href: buildUrl("#/machine", { file }) },
    h("div", h("b", name), renderDiagnosticCount(diagnostics)),
    h("p", description),
    h("small.code", displayPath),
  );

const renderDiagnostic = ({ severity, code, position, message, hint }) =>
  h(
    `div.notice.${severity === "error" ? "failed" : "paused"}`,
    h("small.code", `${position} · ${severity}[${code}]`),
    h("p", message),
    h("small", hint),
  );

export async function renderMachineList() {
  const machines = await getJson("/ui/machines");
  const emptyNotice = h("p.empty", "There are no machine files here. ", h("code", "engine new NAME"), " writes one.");
  const tiles = h("div.tiles", machines.map(renderTile));
  return [h("div.heading", h("h1", "Machines")), machines.length ? tiles : emptyNotice];
}

function renderHeading({ name, description, display_path: displayPath, diagnostics }) {
  const title = h(
    "div",
    h("div.title", h("h1", name), renderDiagnosticCount(diagnostics)),
    h("small.code", displayPath),
    description && h("p", description),
  );
  return h("div.heading", title, h("a", { href: buildUrl("#/runs", { machine: name }) }, "Its runs →"));
}

function renderGraphPanel({ diagram }) {
  const graph = createGraph(diagram);
  return h("section.panel.graph", h("header", h("h2", "Graph"), graph.zoomControls), graph.element);
}

/** `from` is the id of a run whose inputs fill the form. */
export async function renderMachine({ file, from }, signal, onError) {
  const initialValues = from ? await getJson(`/ui/runs/${encodeURIComponent(from)}/inputs`) : {};
  const heading = h("div");
  const graphColumn = h("div.stack.graph");
  const formColumn = h("div.stack");

  async function startRun(fields) {
    const run = await postJson(buildUrl("/ui/machine/runs", { file }), { fields });
    location.hash = buildUrl("#/run", { id: run.run_id });
  }

  function renderColumnPanel({ form, preflightError, diagnostics }) {
    if (!form) return renderPanel("Diagnostics", diagnostics.map(renderDiagnostic));
    const formElement = renderForm(form, "Run", startRun, { draftKey: `${file} ${from ?? ""}`, initialValues });
    return renderPanel("Start a run", preflightError && h("p.notice.paused", preflightError), formElement);
  }

  async function refreshMachine() {
    const { diagram, form, preflight_error: preflightError, ...machine } = await getJson("/ui/machine", { file });
    const { diagnostics } = machine;
    reconcileChildren(heading, [machine], renderHeading);
    reconcileChildren(graphColumn, form ? [{ diagram }] : [], renderGraphPanel);
    const panels = [form && { form, preflightError }, diagnostics.length > 0 && { diagnostics }];
    reconcileChildren(formColumn, panels.filter(Boolean), renderColumnPanel);
  }

  await refreshMachine();
  // An editor may remove the file for a moment while it saves, so a 404 must not end the view.
  startPolling(refreshMachine, POLL_INTERVAL_MS, signal, (error) =>
    error.status === 404 ? showToast(error.message) : onError(error),
  );
  return [heading, h("div.columns.even", graphColumn, formColumn)];
}
