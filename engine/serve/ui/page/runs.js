// The run list view.

import { buildUrl, getJson, startPolling } from "./api.js";
import { h, reconcileChildren, renderBadge, renderSelect } from "./dom.js";
import { formatCost, formatDuration, formatTimestamp, formatTokens } from "./format.js";

const STATUSES = ["running", "paused", "done", "failed", "interrupted", "cancelled"];
const PAGE_SIZE = 100;
const POLL_INTERVAL_MS = 1500;

function renderRow(run) {
  const href = buildUrl("#/run", { id: run.run_id });
  const inputSummary = run.input_summary && h("p.summary", run.input_summary);
  const errorSummary = run.error_summary && h("p.summary.failure", run.error_summary);
  return h(
    "tr",
    h("td", renderBadge(run.status)),
    h("td.main", h("a", { href }, run.machine), h("small.code", run.run_id), inputSummary, errorSummary),
    h("td.wide", formatTimestamp(run.started)),
    h("td.numeric", formatDuration(run.seconds)),
    h("td.numeric.wide", formatTokens(run.usage) || "–"),
    h("td.numeric", formatCost(run.usage) || "–"),
  );
}

const renderHeaderRow = () =>
  h(
    "tr",
    h("th", "Status"),
    h("th", "Machine"),
    h("th.wide", "Started"),
    h("th.numeric", "Time"),
    h("th.numeric.wide", "Tokens"),
    h("th.numeric", "Cost"),
  );

export async function renderRunList({ status = "", machine = "", offset = 0 }, signal, onError) {
  const buildListUrl = (changes) => buildUrl("#/runs", { status, machine, ...changes });
  const tableBody = h("tbody");
  const emptyNotice = h(
    "p.empty",
    status || machine
      ? "No runs match."
      : ["No runs yet. Start one from ", h("a", { href: "#/machines" }, "Machines"), "."],
  );
  const newerUrl = buildListUrl({ offset: Math.max(0, offset - PAGE_SIZE) });
  const newerLink = h("a", { href: newerUrl, hidden: !Number(offset) }, "← Newer");
  const olderLink = h("a", { href: buildListUrl({ offset: Number(offset) + PAGE_SIZE }) }, "Older →");

  async function refreshRuns() {
    const runs = await getJson("/ui/runs", { status, machine, offset, limit: PAGE_SIZE + 1 });
    reconcileChildren(tableBody, runs.slice(0, PAGE_SIZE), renderRow);
    emptyNotice.hidden = runs.length > 0;
    olderLink.hidden = runs.length <= PAGE_SIZE;
  }

  function renderFilter(label, parameter, selectedValue, choices) {
    const options = [["", `Any ${parameter}`], ...choices.map((choice) => [choice, choice])];
    const onChange = (value) => (location.hash = buildListUrl({ [parameter]: value }));
    return renderSelect(label, options, selectedValue, onChange);
  }

  const [machineNames] = await Promise.all([getJson("/ui/machine-names"), refreshRuns()]);
  startPolling(refreshRuns, POLL_INTERVAL_MS, signal, onError);
  const filters = [
    renderFilter("Status", "status", status, STATUSES),
    renderFilter("Machine", "machine", machine, [...new Set([...machineNames, machine].filter(Boolean))]),
  ];
  return [
    h("div.heading", h("h1", "Runs"), h("div.actions", filters)),
    h("section.panel", h("table", h("thead", renderHeaderRow()), tableBody), emptyNotice),
    h("div.actions", newerLink, olderLink),
  ];
}
