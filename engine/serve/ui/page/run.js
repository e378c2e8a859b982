// The run view: status, pending requests, graph and timeline.

import { buildUrl, getJson, postJson, startPolling, streamEvents } from "./api.js";
import {
  copyToClipboard,
  h,
  reconcileChildren,
  renderBadge,
  renderButton,
  renderPanel,
  renderValues,
  setChildren,
} from "./dom.js";
import { renderForm } from "./form.js";
import { formatCost, formatDuration, formatNumber, formatTimestamp, formatTokens } from "./format.js";
import { createGraph } from "./graph.js";
import { createTimeline } from "./timeline.js";

const REQUEST_TITLES = {
  approval: "Approval needed",
  question: "Question",
  doubt: "This call may have run already",
  signal: "Waiting for a signal",
  timer: "Waiting for a timer",
};
const CANCEL_PROMPT = "Cancel this run? A tool call that has started may still take effect.";
const MAX_STREAMED_RESPONSES = 4;
const MAX_STREAMED_CHARACTERS = 2000;
const POLL_INTERVAL_MS = 500;

function renderHeading(run, actions) {
  const title = h(
    "div.title",
    h("h1", h("a", { href: buildUrl("#/machine", { file: run.file }) }, run.machine)),
    renderBadge(run.status),
  );
  const hasStatus = (...statuses) => statuses.includes(run.status);
  const buttons = [
    hasStatus("done", "failed") && renderButton("Copy as test", actions.copyTest),
    hasStatus("failed", "interrupted", "cancelled") && renderButton("Resume", actions.resumeRun),
    hasStatus("failed", "interrupted", "cancelled") && renderButton("Resume on the edited file", actions.resumeEdited),
    !hasStatus("running") && renderButton("Repeat with these inputs", () => actions.repeatRun(run.file)),
    hasStatus("running", "paused", "interrupted") && renderButton("Cancel run", actions.cancelRun),
  ];
  return h(
    "div.heading",
    h("div", title, h("small", h("span.code", run.run_id), ` · ${formatTimestamp(run.started)}`)),
    h("div.actions", buttons),
  );
}

function renderStats({ status, seconds, usage, incomplete_totals: incompleteTotals, fetchedAt }) {
  const placeholder = usage.model_calls ? "unknown" : "–";
  const formatTotal = (text, isIncomplete) => (text ? `${isIncomplete ? "at least " : ""}${text}` : placeholder);
  const stats = {
    Time: formatDuration(seconds + (status === "running" ? (performance.now() - fetchedAt) / 1000 : 0)),
    "Model calls": formatNumber(usage.model_calls ?? 0),
    Tokens: formatTotal(formatTokens(usage), incompleteTotals.tokens),
    Cost: formatTotal(formatCost(usage), incompleteTotals.cost),
  };
  return Object.entries(stats).map(([name, text]) => h("div", h("dt", name), h("dd", text)));
}

function renderResult({ output, error }) {
  if (!error) return h("section.panel.result", h("header", h("h2", "Result")), renderValues(output));
  const title = `${error.kind} error${error.step ? ` in step ${error.step}` : ""}`;
  return renderPanel("Error", h("div.notice.failed", h("b", title), h("pre", error.message)));
}

function renderReplyControls({ id, kind, form }, actions) {
  const renderReplyButton = (label, verdict, className) =>
    renderButton(label, () => actions.sendReply(id, verdict), className);
  const renderReplyForm = (label, onSubmit, ...extraButtons) =>
    renderForm(form, label, onSubmit, { draftKey: `${actions.runId} ${id}`, extraButtons });
  const sendAnswer = (fields) => actions.sendReply(id, "answer", fields);
  const sendEdits = (fields) => actions.sendReply(id, "approve", fields);
  if (kind === "timer") return null;
  if (kind === "signal") return renderReplyForm("Send signal", (fields) => actions.sendSignal(id, fields));
  if (kind === "approval" && form.length) return renderReplyForm("Approve", sendEdits, renderReplyButton("Deny", "deny"));
  if (kind === "approval")
    return h("div.actions", renderReplyButton("Approve", "approve", "primary"), renderReplyButton("Deny", "deny"));
  if (kind === "question") return renderReplyForm("Answer", sendAnswer, renderReplyButton("Decline", "deny"));
  const alternatives = [renderReplyButton("Run it again", "approve"), renderReplyButton("Fail it", "deny")];
  return renderReplyForm("Use this result", sendAnswer, alternatives);
}

function renderPrompt({ kind, prompt, tool, signal }) {
  if (kind === "approval") return h("p.prompt", "Allow this call of ", h("code", tool), "?");
  if (kind === "signal") return h("p.prompt", "The run continues when it receives ", h("code", signal), ".");
  return kind !== "timer" && h("pre.prompt", prompt);
}

function renderDeadline({ kind, deadline }) {
  const time = h("time", { datetime: new Date(deadline * 1000).toISOString() }, formatTimestamp(deadline, "long"));
  return h("p.prompt", kind === "timer" ? "The run continues on " : "This request times out on ", time, ".");
}

function renderWritePreview({ path, description, diff_lines: diffLines }) {
  const lineClasses = { "+": "success", "-": "failure" };
  const lines = diffLines.map((line) => h(`span.${lineClasses[line[0]] ?? ""}`, line));
  return h("div.prompt.preview", h("code", path), h("small", description), lines.length > 0 && h("pre.code.diff", lines));
}

const renderAbandonedCall = (tool) =>
  h("p.notice.paused", "A call of ", h("code", tool), " had not returned when it was cancelled. It may still take effect.");

function renderRequest(request, actions) {
  const { kind, step, prompt, deadline } = request;
  return h(
    "section.panel.request",
    h("header", h("h2", REQUEST_TITLES[kind]), step && h("small", `step ${step}`)),
    renderPrompt(request),
    kind === "approval" && prompt.includes("; ") && h("p.notice.failed", prompt.slice(prompt.indexOf("; ") + 2)),
    request.arguments.length > 0 && renderValues(request.arguments),
    request.write_preview && renderWritePreview(request.write_preview),
    deadline != null && renderDeadline(request),
    renderReplyControls(request, actions),
  );
}

const renderPartialResponse = ({ step, text }) =>
  h("div.panel.streaming", h("small", h("i.dot.running"), `${step ?? "The model"} is writing`), h("pre", text));

/** Shows model responses in `container` while they stream, which is before the ledger has them. */
async function streamResponses(url, container, signal) {
  const responses = new Map(); // by effect address
  try {
    for await (const { type, address, step, text, restart } of streamEvents(url, signal)) {
      if (restart || type === "step_finished") {
        for (const key of responses.keys()) if (`${key}#`.startsWith(`${address}#`)) responses.delete(key);
      } else {
        const previousText = responses.get(address)?.text ?? "";
        responses.set(address, { step, text: (previousText + text).slice(-MAX_STREAMED_CHARACTERS) });
      }
      setChildren(container, [...responses.values()].slice(0, MAX_STREAMED_RESPONSES).map(renderPartialResponse));
    }
  } finally {
    setChildren(container);
  }
}

export async function renderRun({ id, ...timelineQuery }, signal, onError) {
  const apiUrl = `/runs/${encodeURIComponent(id)}`;
  const uiUrl = `/ui${apiUrl}`;
  const heading = h("div");
  const stats = h("dl.panel.stats");
  const requestList = h("div.stack");
  const abandonedCalls = h("div.stack.abandoned");
  const inputOutput = h("div.input-output");
  const liveResponses = h("div.stack.live");
  const graphPanel = h("section.panel.graph");
  const timeline = createTimeline(uiUrl, timelineQuery, (query) => {
    graph.selectNode(query.node);
    history.replaceState(null, "", buildUrl("#/run", { id, ...query }));
  });
  let renderedRun, graph, activeStream;

  const actions = {
    runId: id,
    sendReply: (requestId, verdict, fields) =>
      postJson(`${uiUrl}/requests/${requestId}`, { verdict, fields }).then(refreshRun),
    sendSignal: (requestId, fields) => postJson(`${uiUrl}/signals/${requestId}`, { fields }).then(refreshRun),
    resumeRun: () => postJson(`${apiUrl}/resume`).then(refreshRun),
    resumeEdited: () => postJson(`${uiUrl}/resume-edited`).then(refreshRun),
    repeatRun: async (file) => (location.hash = buildUrl("#/machine", { file, from: id })),
    cancelRun: async () => confirm(CANCEL_PROMPT) && postJson(`${apiUrl}/cancel`).then(refreshRun),
    copyTest: async () => copyToClipboard(await getJson(`${uiUrl}/test`), "a case for verifies"),
  };

  function updateView(run) {
    if (JSON.stringify(run.diagram) !== JSON.stringify(renderedRun?.diagram)) {
      graph = createGraph(run.diagram, timeline.toggleNodeFilter);
      const content = run.load_error ? h("p.notice.failed", run.load_error) : graph.element;
      setChildren(graphPanel, h("header", h("h2", "Path"), graph.zoomControls), content);
    }
    graph.highlightPath(run.path);
    graph.selectNode(timeline.query.node);
    const { run_id, machine, file, status, started, inputs, output, error } = run;
    reconcileChildren(heading, [{ run_id, machine, file, status, started }], (item) => renderHeading(item, actions));
    setChildren(stats, renderStats(run));
    reconcileChildren(requestList, [...run.requests, run.omitted_request_count].filter(Boolean), (item) =>
      item.id ? renderRequest(item, actions) : h("p.notice.paused", `${formatNumber(item)} more requests are pending.`),
    );
    setChildren(abandonedCalls, run.abandoned_calls.map(renderAbandonedCall));
    const results = ["done", "failed"].includes(status) ? [{ output, error }] : [];
    reconcileChildren(inputOutput, [{ inputs }, ...results], (item) =>
      item.inputs ? renderPanel("Inputs", renderValues(inputs)) : renderResult(item),
    );
    renderedRun = run;
  }

  async function refreshRun() {
    const run = { ...(await getJson(uiUrl)), fetchedAt: performance.now() };
    await timeline.refreshRows(run.status === "running"); // fetched second, so that the rows are never older than `run.version`
    updateView(run);
    if (run.is_local)
      activeStream ??= streamResponses(`${uiUrl}/deltas`, liveResponses, signal)
        .catch(() => {})
        .finally(() => (activeStream = null));
  }

  async function checkForUpdate() {
    if ((await getJson(`${uiUrl}/version`)) !== renderedRun.version) await refreshRun();
    else if (renderedRun.status === "running") setChildren(stats, renderStats(renderedRun));
  }

  await refreshRun();
  startPolling(checkForUpdate, POLL_INTERVAL_MS, signal, onError);
  const columns = h("div.columns", graphPanel, h("div.stack", timeline.element, liveResponses));
  return [heading, stats, abandonedCalls, requestList, inputOutput, columns];
}
