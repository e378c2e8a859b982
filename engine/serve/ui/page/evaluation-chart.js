// The scatter chart of a score against cost. Coordinates are percentages, so text keeps its size at any width.

import { h, svg } from "./dom.js";
import { formatScore } from "./format.js";

const MAX_TICK_INTERVALS = 5;
const LABEL_MERGE_DISTANCE = 0.07; // as a fraction of each axis
const MAX_LABEL_NUMBERS = 6;
const formatTick = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 }).format;
// In order of preference. An axis is used only if every variant has a value on it.
const COST_AXES = [
  { key: "cost", title: "Cost of all runs", formatValue: (value) => `$${formatTick(value)}` },
  { key: "tokens", title: "Tokens of all runs", formatValue: formatTick },
  { key: "model_calls", title: "Model calls of all runs", formatValue: formatTick },
];

export const findScore = (variant, scoreName) => variant.scores.find(({ name }) => name === scoreName)?.summary;

/** Returns round ticks that span `values` and 0, and a function from a value to its fraction of that span. */
function createScale(values) {
  const minimum = Math.min(0, ...values);
  const span = Math.max(0, ...values) - minimum || 1;
  const magnitude = 10 ** Math.floor(Math.log10(span / MAX_TICK_INTERVALS));
  const step = magnitude * ([1, 2, 5].find((factor) => factor * magnitude * MAX_TICK_INTERVALS >= span) ?? 10);
  const firstIndex = Math.floor(minimum / step);
  const intervalCount = Math.ceil((minimum + span) / step) - firstIndex;
  return {
    ticks: Array.from({ length: intervalCount + 1 }, (_, index) => (firstIndex + index) * step),
    normalizeValue: (value) => (value / step - firstIndex) / intervalCount,
  };
}

/** Returns the variants' numbers as labels. Nearby points share one label, so that no number covers another. */
function renderLabels(positions) {
  const clusters = [];
  for (const [index, { x, y }] of positions.entries()) {
    const cluster = clusters.find((other) => Math.hypot(other.x - x, other.y - y) < LABEL_MERGE_DISTANCE);
    if (cluster) cluster.numbers.push(index + 1);
    else clusters.push({ x, y, numbers: [index + 1] });
  }
  return clusters.map(({ x, y, numbers }) => {
    const [className, dx] = x > 0.5 ? ["left", -10] : ["right", 10];
    const text = numbers.slice(0, MAX_LABEL_NUMBERS).join(", ") + (numbers.length > MAX_LABEL_NUMBERS ? ", …" : "");
    return svg(`text.point-label.${className}`, { x: `${100 * x}%`, y: `${100 - 100 * y}%`, dx }, text);
  });
}

export function renderChart(variants, scoreName) {
  const axis = COST_AXES.find(({ key }) => {
    const amounts = variants.map(({ usage }) => usage[key]);
    return !amounts.includes(null) && amounts.some(Boolean);
  });
  if (!axis) return h("p.empty", "No variant called a model.");
  const points = variants.map((variant) => {
    const { mean, low, high } = findScore(variant, scoreName);
    return { label: variant.label, cost: variant.usage[axis.key], mean, low: low ?? mean, high: high ?? mean };
  });
  const xScale = createScale(points.map(({ cost }) => cost));
  const yScale = createScale(points.flatMap(({ low, high }) => [low, high]));
  const getX = (value) => `${100 * xScale.normalizeValue(value)}%`;
  const getY = (value) => `${100 - 100 * yScale.normalizeValue(value)}%`;

  const renderXTick = (tick) => svg("text.x-tick", { x: getX(tick), y: "100%", dy: 24 }, axis.formatValue(tick));
  const renderYTick = (tick) => [
    svg("line.gridline", { x1: 0, x2: "100%", y1: getY(tick), y2: getY(tick) }),
    svg("text.y-tick", { x: -14, y: getY(tick) }, formatTick(tick)),
  ];
  const renderInterval = ({ cost, low, high }) =>
    svg("line.interval", { x1: getX(cost), x2: getX(cost), y1: getY(low), y2: getY(high) });
  const renderPoint = ({ label, cost, mean }) =>
    svg(
      "circle",
      { cx: getX(cost), cy: getY(mean), r: 6 },
      svg("title", `${label}: ${formatScore(mean)} at ${axis.formatValue(cost)}`),
    );
  const marks = [
    xScale.ticks.map(renderXTick),
    yScale.ticks.map(renderYTick),
    points.map(renderInterval),
    points.map(renderPoint),
    renderLabels(points.map(({ cost, mean }) => ({ x: xScale.normalizeValue(cost), y: yScale.normalizeValue(mean) }))),
  ];
  return h(
    "figure.chart",
    h("small", scoreName),
    h("div", svg("svg", { role: "img", "aria-label": `${scoreName} against ${axis.title.toLowerCase()}` }, marks)),
    h("figcaption", h("small", `${axis.title}, including cache hits`)),
  );
}
