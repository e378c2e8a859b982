// The evaluation list view, and the view of one evaluation.

import { buildUrl, getJson } from "./api.js";
import { h, renderBadge, renderPanel, renderSelect } from "./dom.js";
import { renderChanges } from "./evaluation-changes.js";
import { findScore, renderChart } from "./evaluation-chart.js";
import { formatCost, formatCount, formatDuration, formatNumber, formatScore, formatTimestamp } from "./format.js";

function renderListRow(report) {
  const link = h("a", { href: buildUrl("#/evaluation", { id: report.id }) }, report.machine ?? report.id);
  if (report.error) return h("tr", h("td.main", { colspan: 4 }, link, h("p.summary.failure", report.error)));
  const describeVariant = ({ label, scores: [{ name, summary }] }) => `${label}: ${name} ${formatScore(summary.mean)}`;
  const status = report.gates.every((gate) => gate.passed) ? "done" : "failed";
  return h(
    "tr",
    h("td.main", link, h("small.code", report.id), h("p.summary", report.variants.map(describeVariant).join(" · "))),
    h("td", report.gates.length ? renderBadge(status, status === "done" ? "passed" : status) : "–"),
    h("td.numeric.wide", report.variants.length),
    h("td.wide", formatTimestamp(report.finished)),
  );
}

export async function renderEvaluationList({ offset }) {
  const { entries, next_offset: nextOffset } = await getJson("/ui/evaluations", { offset });
  const header = h("tr", h("th", "Machine"), h("th", "Gates"), h("th.numeric.wide", "Variants"), h("th.wide", "Finished"));
  const content = entries.length
    ? h("table", h("thead", header), h("tbody", entries.map(renderListRow)))
    : h("p.empty", "No evaluations yet. Run ", h("code", "engine eval FILE"), ".");
  return [
    h("div.heading", h("h1", "Evaluations")),
    h("section.panel", content),
    h(
      "div.actions",
      offset && h("a", { href: "#/evaluations" }, "← Newest"),
      nextOffset && h("a", { href: buildUrl("#/evaluations", { offset: nextOffset }) }, "Older →"),
    ),
  ];
}

const renderEstimate = ({ mean, low, high }, isSigned) => [
  h("b", formatScore(mean, isSigned)),
  low != null && [" ", h("small.bounds", `[${formatScore(low, isSigned)}, ${formatScore(high, isSigned)}]`)],
];

function renderComparison({ reference, difference, is_significant: isSignificant, p_value: pValue }) {
  const [status, verdict] = difference.mean > 0 ? ["success", "higher"] : ["failure", "lower"];
  return h(
    "p.comparison",
    isSignificant ? renderBadge(status, verdict) : renderBadge("queued", "within noise"),
    h("span", renderEstimate(difference, true)),
    h("small", `vs ${reference}, p=${pValue.toPrecision(2)}`),
  );
}

function formatUsage(usage) {
  if (!usage.model_calls) return "–";
  const tokens = usage.tokens != null && formatCount(usage.tokens, "token");
  return [formatCost(usage), tokens].filter(Boolean).join(" · ") || "unknown";
}

function renderVariantTable(variants, comparisons) {
  const renderRow = (title, renderCell) =>
    h("tr", h("th", { scope: "row" }, title), variants.map((variant) => h("td", renderCell(variant))));

  function renderScoreRow({ name }) {
    return renderRow(name, (variant) => {
      const summary = findScore(variant, name);
      return [
        h("p", renderEstimate(summary)),
        summary.pass_k && h("p", h("small", `pass^${variant.repeat_count} `), renderEstimate(summary.pass_k)),
        summary.error_count > 0 && h("p.field-error", formatCount(summary.error_count, "score error")),
        comparisons.filter((item) => item.score === name && item.variant === variant.label).map(renderComparison),
      ];
    });
  }

  const headers = variants.map(({ label }, index) => h("th", { scope: "col" }, h("span.marker", index + 1), label));
  const rows = [
    variants[0].scores.map(renderScoreRow),
    renderRow("Errors", (variant) => formatNumber(variant.error_count)),
    renderRow("Cost", (variant) => formatUsage(variant.usage)),
    variants.some((variant) => variant.judge_usage.model_calls) &&
      renderRow("Judge cost", (variant) => formatUsage(variant.judge_usage)),
    renderRow("Median, p95", ({ latency }) => (latency ? [latency.median, latency.p95].map(formatDuration).join(", ") : "–")),
  ];
  const table = h("table", h("thead", h("tr", h("td"), headers)), h("tbody", rows));
  return h("div.variants", { tabindex: 0, role: "region", "aria-label": "Variants" }, table);
}

export async function renderEvaluation(query) {
  const [report, { entries }] = await Promise.all([
    getJson(`/ui/evaluations/${encodeURIComponent(query.id)}`),
    getJson("/ui/evaluations"),
  ]);
  const selectValid = (choices, value) => (choices.includes(value) ? value : choices[0]);
  const evalNames = [...new Set(report.variants.map((variant) => variant.eval))];
  const evalName = selectValid(evalNames, query.eval);
  const belongsToEval = (item) => item.eval === evalName;
  const variants = report.variants.filter(belongsToEval);
  const scoreNames = variants[0].scores.map(({ name }) => name);
  const scoreName = selectValid(scoreNames, query.score);

  function renderFilter(label, choices, selectedValue, buildQuery) {
    const onChange = (value) => (location.hash = buildUrl("#/evaluation", buildQuery(value)));
    const options = choices.map((choice) => [choice, `${label}: ${choice}`]);
    return choices.length > 1 && renderSelect(label, options, selectedValue, onChange);
  }

  const { row_count: rowCount, repeat_count: repeatCount } = variants[0];
  const facts = [evalName, formatCount(rowCount, "row"), repeatCount > 1 && formatCount(repeatCount, "repeat")];
  const subtitle = [...facts, formatTimestamp(report.finished), report.id].filter(Boolean).join(" · ");
  const renderGate = (gate) => h(`p.notice.${gate.passed ? "done" : "failed"}`, `${gate.variant}: ${gate.message}`);
  const otherReports = entries.filter((entry) => entry.id !== report.id && entry.file === report.file);
  return [
    h(
      "div.heading",
      h("div", h("h1", `Evaluation of ${report.machine}`), h("p", h("small", subtitle))),
      h(
        "div.actions",
        renderFilter("Eval", evalNames, evalName, (value) => ({ id: report.id, eval: value })),
        renderFilter("Score", scoreNames, scoreName, (value) => ({ ...query, score: value, offset: 0 })),
      ),
    ),
    report.gates.filter((gate) => !gate.passed).map(renderGate),
    report.notes.map((note) => h("p.notice.paused", note)),
    h(
      "div.columns.even",
      renderPanel("Variants, with 95% intervals", renderVariantTable(variants, report.comparisons.filter(belongsToEval))),
      renderPanel("Score against cost", renderChart(variants, scoreName)),
    ),
    await renderChanges({ report, otherReports, variants, scoreName, query }),
    report.gates.filter((gate) => gate.passed).map(renderGate),
  ];
}
