// A run's timeline, one page of rows at a time. Expanding a row fetches its detail cards.

import { buildUrl, getJson, postJson } from "./api.js";
import {
  copyToClipboard,
  h,
  reconcileChildren,
  renderButton,
  renderSelect,
  renderValues,
  setChildren,
  showToast,
} from "./dom.js";
import { formatCost, formatDuration, formatNumber, formatTokens } from "./format.js";

const FILTERS = [
  ["all", "Everything"],
  ["model", "Model calls"],
  ["tool", "Tool calls"],
  ["failed", "Errors"],
];
const STATUS_LABELS = { handled: "handled error", queued: "queued", cancelled: "cancelled" };
const LAST_OFFSET = Number.MAX_SAFE_INTEGER;
const MAX_INDENT_DEPTH = 10;

function renderSection({ label, values, style = "", collapsed }) {
  return collapsed
    ? h(`details.section.${style}`, h("summary", label), renderValues(values))
    : h(`div.section.${style}`, h("h4", label), renderValues(values));
}

function renderCard(runUrl, { title, sections, seconds, usage = {}, record_seq: recordSeq }) {
  const tokens =
    formatTokens(usage) && `${formatNumber(usage.input_tokens ?? 0)} in, ${formatNumber(usage.output_tokens ?? 0)} out`;
  const stats = [seconds && formatDuration(seconds), tokens, formatCost(usage)].filter(Boolean).join(" · ");
  const copyCurl = async () => copyToClipboard(await getJson(`${runUrl}/curl/${recordSeq}`), "the request as curl");
  const curlButton = recordSeq && renderButton("Copy as curl", copyCurl, "small");
  const header = title && h("header", h("h3", title), h("small", stats), curlButton);
  return h("div.card", header, sections.map(renderSection));
}

function renderForkButtons(runUrl, address) {
  async function forkRun(edited) {
    const fork = await postJson(`${runUrl}/forks`, { address, edited });
    location.hash = buildUrl("#/run", { id: fork.run_id });
  }
  return h(
    "div.actions",
    renderButton("Fork from this step", () => forkRun(false)),
    renderButton("Fork on the edited file", () => forkRun(true)),
  );
}

function renderRowSummary({ depth, title, kind, status, summary, span, usage }) {
  const label = h(
    "span.label",
    h(`i.dot.${status}`, { title: status }),
    h("b", title),
    kind !== "iteration" && !title.startsWith(kind) && h("span.verb", kind),
    Object.hasOwn(STATUS_LABELS, status) && h(`span.badge.${status}`, STATUS_LABELS[status]),
    h("span.summary", summary),
  );
  label.style.setProperty("--depth", Math.min(depth, MAX_INDENT_DEPTH));
  const bar = span && h("i");
  bar?.style.setProperty("--from", span[0]);
  bar?.style.setProperty("--to", span[1]);
  const stats = [span && formatDuration(span[1] - span[0]), formatTokens(usage), formatCost(usage)];
  const cells = stats.map((text) => h("span.numeric", text));
  return h("summary", label, h("span.span", bar), cells);
}

/**
 * Returns the timeline component, with the `offset`, `filter` and `node` of a URL. `onQueryChange` receives their new
 * values. Without an `offset`, the timeline of a live run follows its last page.
 */
export function createTimeline(runUrl, { offset, filter, node }, onQueryChange) {
  const query = { offset, filter, node };
  let hasBeenLive = false;
  const expandedKeys = new Set();
  const rowList = h("div.lines");
  const pager = h("div.pager");
  const nodeFilterChip = h("span");
  const emptyNotice = h("p.empty", "No steps to show.");

  function renderRow(row) {
    const cardList = h("div.cards");
    async function ontoggle() {
      if (!element.open) return expandedKeys.delete(row.key);
      expandedKeys.add(row.key);
      const cards = await getJson(`${runUrl}/cards`, { key: row.key }).catch((error) => showToast(error.message));
      if (!cards) return;
      const content = cards.length ? cards.map((card) => renderCard(runUrl, card)) : h("small", "Its steps are below.");
      setChildren(cardList, content, row.fork_address && renderForkButtons(runUrl, row.fork_address));
    }
    const element = h(
      "details.line",
      { ontoggle, open: expandedKeys.has(row.key), "data-kind": row.kind },
      renderRowSummary(row),
      cardList,
    );
    return element;
  }

  function renderPageButton(label, offset, isEnabled) {
    const button = renderButton(label, () => updateQuery({ offset: String(offset) }), "small");
    button.disabled = !isEnabled;
    return button;
  }

  function renderPager({ offset, page_size: pageSize, total, rows }) {
    const hasPrevious = offset > 0;
    const hasNext = offset + pageSize < total;
    return [
      renderPageButton("First", 0, hasPrevious),
      renderPageButton("Earlier", offset - pageSize, hasPrevious),
      h("small", `${formatNumber(offset + 1)}–${formatNumber(offset + rows.length)} of ${formatNumber(total)}`),
      renderPageButton("Later", offset + pageSize, hasNext),
      renderPageButton("Last", LAST_OFFSET, hasNext),
    ];
  }

  async function refreshRows(isLive = false) {
    hasBeenLive ||= isLive;
    const sentQuery = JSON.stringify(query);
    const page = await getJson(`${runUrl}/rows`, { ...query, offset: query.offset ?? (hasBeenLive && LAST_OFFSET) });
    if (sentQuery !== JSON.stringify(query)) return;
    const { documentElement: root } = document;
    const isAtBottom = root.scrollTop > 0 && root.scrollHeight - root.scrollTop - root.clientHeight < 2;
    const clearNodeFilter = () => updateQuery({ node: null });
    reconcileChildren(nodeFilterChip, [query.node].filter(Boolean), (id) =>
      renderButton(`${id} ✕`, clearNodeFilter, "small"),
    );
    rowList.style.setProperty("--seconds", page.seconds || 1);
    rowList.classList.toggle("flat", Boolean(query.node) || (query.filter ?? "all") !== "all");
    reconcileChildren(rowList, page.rows, renderRow);
    setChildren(pager, page.total > page.page_size && renderPager(page));
    emptyNotice.hidden = page.total > 0;
    if (isLive && isAtBottom) root.scrollTop = root.scrollHeight;
  }

  async function updateQuery(changes) {
    Object.assign(query, { offset: null }, changes);
    onQueryChange(query);
    await refreshRows().catch((error) => showToast(error.message));
  }

  const filterSelect = renderSelect("Show", FILTERS, filter ?? "all", (filter) => updateQuery({ filter }));
  const legend = h(
    "div.legend",
    h("span.label", "Step"),
    h("span.span"),
    ["Time", "Tokens", "Cost"].map((text) => h("span.numeric", text)),
  );
  const element = h(
    "section.panel.timeline",
    h("header", h("h2", "Timeline"), nodeFilterChip, filterSelect),
    pager,
    legend,
    rowList,
    emptyNotice,
  );
  const toggleNodeFilter = (node) => updateQuery({ node: node === query.node ? null : node });
  return { element, query, refreshRows, toggleNodeFilter };
}
