// The inbox view: the pending requests of all runs.

import { buildUrl, getJson, startPolling } from "./api.js";
import { h, reconcileChildren, renderBadge } from "./dom.js";
import { formatTimestamp } from "./format.js";

const POLL_INTERVAL_MS = 1500;

const renderRow = ({ run_id: id, machine, kind, step, summary, deadline }) =>
  h(
    "tr",
    h("td", renderBadge(kind === "error" ? "failed" : "paused", kind === "doubt" ? "in doubt" : kind)),
    h(
      "td.main",
      h("a", { href: buildUrl("#/run", { id }) }, step ? `${machine} · ${step}` : machine),
      h("small.code", id),
      h("p.summary", summary),
    ),
    h("td.wide", deadline ? formatTimestamp(deadline) : "–"),
  );

export async function renderInbox({ offset }, signal, onError) {
  const tableBody = h("tbody");
  const emptyNotice = h("p.empty", "No request is waiting.");
  const nextLink = h("a", "Older →");

  async function refreshEntries() {
    const { entries, next_offset: nextOffset } = await getJson("/ui/inbox", { offset });
    reconcileChildren(tableBody, entries, renderRow);
    emptyNotice.hidden = entries.length > 0 || Boolean(nextOffset);
    Object.assign(nextLink, { hidden: !nextOffset, href: buildUrl("#/inbox", { offset: nextOffset }) });
  }

  await refreshEntries();
  startPolling(refreshEntries, POLL_INTERVAL_MS, signal, onError);
  const headerRow = h("tr", h("th", "Kind"), h("th", "Request"), h("th.wide", "Deadline"));
  return [
    h("div.heading", h("h1", "Inbox")),
    h("section.panel", h("table", h("thead", headerRow), tableBody), emptyNotice),
    h("div.actions", h("a", { href: "#/inbox", hidden: !offset }, "← Newest"), nextLink),
  ];
}
