// The rows whose score differs between two variants, with links to their runs.

import { buildUrl, getJson } from "./api.js";
import { h, renderBadge, renderButton, renderPanel, renderSelect, setChildren, showToast } from "./dom.js";
import { findScore } from "./evaluation-chart.js";
import { formatCount, formatNumber, formatScore, formatTimestamp } from "./format.js";

const DIRECTIONS = [["all", "Worse and better"], ["worse", "Worse"], ["better", "Better"]];

function renderRun({ run_id: runId, value, output, explanation }) {
  const content = [h("b", formatScore(value)), " ", output];
  const link = runId ? h("a", { href: buildUrl("#/run", { id: runId }) }, content) : content;
  return h("p", link, explanation && h("small", ` ${explanation}`));
}

const renderRow = (row) =>
  h(
    "div.change",
    h("div", renderBadge(row.difference > 0 ? "success" : "failure", formatScore(row.difference, true))),
    h("div", h("small", `Line ${row.line}`), h("p", row.inputs)),
    h("div.reference-runs", h("small", "Reference"), row.reference_runs.map(renderRun)),
    h("div.variant-runs", h("small", "Variant"), row.variant_runs.map(renderRun)),
  );

function formatCounts(page) {
  const counts = `${formatNumber(page.worse_count)} worse and ${formatNumber(page.better_count)} better`;
  const edits = page.edited_count ? ` Columns other than the inputs differ in ${formatCount(page.edited_count, "row")}.` : "";
  return `${counts}, of ${formatCount(page.shared_count, "row")} that both have.${edits}`;
}

/** The reference is a variant of `report` or of `otherReports`. The selection is written to `query` and to the URL. */
export async function renderChanges({ report, otherReports, variants, scoreName, query }) {
  const listReferences = (source) =>
    source.variants
      .filter((variant) => variant.eval === variants[0].eval && findScore(variant, scoreName))
      .map(({ index, label }) => [
        `${source.id}:${index}`,
        source === report ? label : `${label} (${formatTimestamp(source.finished, "medium")})`,
      ]);
  const references = [report, ...otherReports].flatMap(listReferences);
  if (references.length < 2)
    return renderPanel("Changed rows", h("p.empty", "Nothing to compare. Use --matrix, or evaluate the file again after an edit."));

  const previousReference = otherReports.filter(({ finished }) => finished < report.finished).flatMap(listReferences)[0];
  const defaultReference = variants.length > 1 ? references[0] : (previousReference ?? references[1]);
  const variantOptions = variants.map(({ index, label }) => [`${index}`, label]);
  const content = h("div");
  let latestRequest;

  async function refreshRows() {
    const [referenceId, reference] = query.reference.split(":");
    const { variant, direction, offset } = query;
    const parameters = { score: scoreName, reference_id: referenceId, reference, variant, direction, offset };
    const request = (latestRequest = getJson(`/ui/evaluations/${encodeURIComponent(report.id)}/changes`, parameters));
    const page = await request;
    if (request !== latestRequest) return;
    const renderPageButton = (label, pageOffset) =>
      renderButton(label, () => updateQuery({ offset: pageOffset }).then(() => content.scrollIntoView()));
    const pageButtons = [
      offset > 0 && renderPageButton("First page", 0),
      page.next_offset && renderPageButton("Next page", page.next_offset),
    ];
    setChildren(content, h("p.counts", formatCounts(page)), page.rows.map(renderRow), h("div.actions", pageButtons));
  }

  function updateQuery(changes) {
    history.replaceState(null, "", buildUrl("#/evaluation", Object.assign(query, changes)));
    return refreshRows().catch((error) => showToast(error.message));
  }

  function renderFilter(label, parameter, options, [defaultValue]) {
    if (!options.some(([value]) => value === query[parameter])) query[parameter] = defaultValue;
    const onChange = (value) => updateQuery({ [parameter]: value, offset: 0 });
    return h("label", h("small", label), renderSelect(label, options, query[parameter], onChange));
  }

  const filters = [
    renderFilter("Reference", "reference", references, defaultReference),
    renderFilter("Variant", "variant", variantOptions, variantOptions[1] ?? variantOptions[0]),
    renderFilter("Direction", "direction", DIRECTIONS, DIRECTIONS[0]),
  ];
  await refreshRows();
  return h("section.panel.changes", h("header", h("h2", `Changed rows: ${scoreName}`)), h("div.actions", filters), content);
}
