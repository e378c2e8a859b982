// A machine's diagram, laid out by dagre, with a run's execution path highlighted.

import { h, renderButton, setChildren, svg } from "./dom.js";
import { formatNumber } from "./format.js";
import dagre from "./vendor/dagre.js";

const LINE_HEIGHT = 15;
const PADDING = 11;
const MAX_LINE_LENGTH = 34; // in characters; the node's tooltip has the full text
const ZOOM_FACTOR = 1.25;
const MIN_SCALE = 0.1;
const MAX_SCALE = 3;

const canvasContext = document.createElement("canvas").getContext("2d");

function truncateText(text) {
  const characters = [...text];
  return characters.length > MAX_LINE_LENGTH ? `${characters.slice(0, MAX_LINE_LENGTH - 1).join("")}…` : text;
}

function measureWidth(text, font) {
  canvasContext.font = `${font} ${getComputedStyle(document.body).fontFamily}`;
  return canvasContext.measureText(truncateText(text)).width;
}

// Dagre uses ids as object keys, and a step may have an id such as `constructor`.
const toLayoutId = (id) => `:${id}`;
const isStepNode = (id) => !id.includes("/");

function computeLayout({ nodes, edges, groups }) {
  const layout = new dagre.graphlib.Graph({ compound: true, multigraph: true });
  layout.setGraph({ nodesep: 18, edgesep: 12, ranksep: 26, marginx: 16, marginy: 16 });
  for (const { id, parent } of groups)
    layout.setNode(toLayoutId(id), {}).setParent(toLayoutId(id), parent ? toLayoutId(parent) : undefined);
  for (const { id, title, details, group } of Object.values(nodes)) {
    const textWidth = Math.max(measureWidth(title, "600 13px"), ...details.map((line) => measureWidth(line, "11px")));
    const width = Math.max(64, textWidth + 2 * PADDING);
    layout.setNode(toLayoutId(id), { width, height: LINE_HEIGHT * (details.length + 1) + 14 });
    if (group && groups.length) layout.setParent(toLayoutId(id), toLayoutId(group));
  }
  for (const [index, { source, target, label }] of edges.entries()) {
    const labelBox = label ? { width: measureWidth(label, "11px") + 8, height: LINE_HEIGHT, labelpos: "c" } : {};
    layout.setEdge(toLayoutId(source), toLayoutId(target), labelBox, `${index}`);
  }
  dagre.layout(layout);
  return layout;
}

/** Dagre throws on some nestings of groups. The fallback is a layout without groups. */
function computeLayoutWithFallback(diagram) {
  try {
    return { layout: computeLayout(diagram), groups: diagram.groups };
  } catch {
    return { layout: computeLayout({ ...diagram, groups: [] }), groups: [] };
  }
}

function buildCurvePath([start, ...points]) {
  const segments = points.map((point, index) => {
    const next = points[index + 1];
    return next
      ? `Q${point.x},${point.y} ${(point.x + next.x) / 2},${(point.y + next.y) / 2}`
      : `L${point.x},${point.y}`;
  });
  return `M${start.x},${start.y}${segments.join("")}`;
}

function renderGroup({ kind, title }, { x, y, width, height }) {
  const left = x - width / 2;
  const top = y - height / 2;
  return svg(
    `g.group.${kind}`,
    svg("rect", { x: left, y: top, width, height, rx: 10 }),
    svg("text", { x: left + 7, y: top + 11 }, truncateText(title)),
  );
}

function renderEdge({ kind, label }, { points, x, y, width }) {
  return svg(
    `g.edge.${kind}`,
    svg("title", label),
    svg("path", { d: buildCurvePath(points) }),
    label && svg("rect", { x: x - width / 2, y: y - LINE_HEIGHT / 2, width, height: LINE_HEIGHT, rx: 4 }),
    label && svg("text", { x, y: y + 4 }, truncateText(label)),
  );
}

function renderNode({ id, kind, title, details }, { x, y, width, height }, onSelect) {
  const baseline = 19 - height / 2;
  const buttonAttributes = onSelect && {
    tabindex: 0,
    role: "button",
    onclick: () => onSelect(id),
    onkeydown: ({ key }) => key === "Enter" && onSelect(id),
  };
  const cornerRadius = ["start", "end"].includes(kind) ? Math.min(18, height / 2) : 7;
  return svg(
    "g.node",
    { transform: `translate(${x},${y})`, "data-node": id, "data-kind": kind, ...buttonAttributes },
    svg("title", [title, ...details].join("\n")),
    svg("rect", { x: -width / 2, y: -height / 2, width, height, rx: cornerRadius }),
    svg("text.name", { y: baseline }, truncateText(title)),
    details.map((line, index) => svg("text", { y: baseline + LINE_HEIGHT * (index + 1) }, truncateText(line))),
    svg("g.visits", { transform: `translate(${width / 2 - 2},${-height / 2})` }),
  );
}

function renderVisitCount(visitCount) {
  if (visitCount <= 1) return null;
  const text = `×${formatNumber(visitCount)}`;
  const width = 9 + 7 * text.length;
  return [svg("rect", { x: -width / 2, y: -8, width, height: 16, rx: 8 }), svg("text", { y: 3.5 }, text)];
}

const renderArrowMarker = (id) =>
  svg(
    "marker",
    {
      id,
      viewBox: "0 0 8 8",
      refX: 7.5,
      refY: 4,
      markerWidth: 7,
      markerHeight: 7,
      markerUnits: "userSpaceOnUse",
      orient: "auto",
    },
    svg("path", { d: "M0,0L8,4L0,8z" }),
  );

/** Returns a scrolling element for `image`, and its zoom buttons. The initial scale is 1, at which text is legible. */
function createViewport(image, width) {
  const element = h("div.canvas", image);
  let scale = 1;

  async function setScale(newScale) {
    const center = element.scrollWidth ? (element.scrollLeft + element.clientWidth / 2) / element.scrollWidth : 0.5;
    scale = Math.min(MAX_SCALE, Math.max(MIN_SCALE, newScale));
    image.style.width = `${width * scale}px`;
    element.scrollLeft = center * element.scrollWidth - element.clientWidth / 2;
  }

  function renderZoomButton(text, label, computeScale) {
    const button = renderButton(text, () => setScale(computeScale()), "small");
    return Object.assign(button, { ariaLabel: label, title: label });
  }

  setScale(1);
  const layoutObserver = new ResizeObserver(() => {
    if (!element.clientWidth) return;
    element.scrollLeft = (element.scrollWidth - element.clientWidth) / 2;
    layoutObserver.disconnect();
  });
  layoutObserver.observe(element);
  const zoomControls = [
    renderZoomButton("−", "Zoom out", () => scale / ZOOM_FACTOR),
    renderZoomButton("+", "Zoom in", () => scale * ZOOM_FACTOR),
    renderZoomButton("Fit", "Fit to width", () => Math.min(1, element.clientWidth / width)),
  ];
  return { element, zoomControls };
}

/** Returns the graph component. `onSelect` is called with the id of a step's node when that node is clicked. */
export function createGraph(diagram, onSelect) {
  if (!diagram)
    return {
      element: h("p.empty", "This machine is too large to draw here; engine graph prints it."),
      highlightPath() {},
      selectNode() {},
    };
  const { layout, groups } = computeLayoutWithFallback(diagram);
  const nodes = new Map(
    Object.values(diagram.nodes).map((node) => [
      node.id,
      renderNode(node, layout.node(toLayoutId(node.id)), isStepNode(node.id) && onSelect),
    ]),
  );
  const edges = diagram.edges.map((edge, index) =>
    renderEdge(edge, layout.edge(toLayoutId(edge.source), toLayoutId(edge.target), `${index}`)),
  );
  const { width, height } = layout.graph();
  const image = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, "aria-label": "The machine's graph" },
    svg("defs", renderArrowMarker("arrow"), renderArrowMarker("taken")),
    groups.map((group) => renderGroup(group, layout.node(toLayoutId(group.id)))),
    edges,
    [...nodes.values()],
  );
  const { element, zoomControls } = createViewport(image, width);

  function highlightPath(path) {
    const takenEdges = path.edge_indexes.map((index) => diagram.edges[index]);
    const reachedIds = new Set(takenEdges.flatMap(({ source, target }) => [source, target]));
    const statuses = new Map(Object.entries(path.statuses));
    const visitCounts = new Map(Object.entries(path.visit_counts));
    edges.forEach((edge, index) => edge.classList.toggle("taken", path.edge_indexes.includes(index)));
    for (const [id, node] of nodes) {
      node.dataset.status = statuses.get(id) ?? (reachedIds.has(id) && !isStepNode(id) ? "done" : "unvisited");
      setChildren(node.lastChild, renderVisitCount(visitCounts.get(id) ?? 0));
    }
  }

  const selectNode = (selectedId) => nodes.forEach((node, id) => node.classList.toggle("selected", id === selectedId));
  return { element, zoomControls, highlightPath, selectNode };
}
