// Formatting of durations, token counts and costs. An unknown value is formatted as an empty string.

export const formatNumber = new Intl.NumberFormat("en").format;

export function formatDuration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${formatNumber(Math.round(seconds / 60))} min`;
}

export const formatTimestamp = (unixSeconds, timeStyle = "short") =>
  new Date(unixSeconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle });

export const formatTokens = ({ input_tokens: input, output_tokens: output }) =>
  input == null && output == null ? "" : formatNumber((input ?? 0) + (output ?? 0));

export const formatCost = ({ cost }) =>
  cost == null ? "" : `$${cost.toFixed(cost >= 1 || !cost ? 2 : cost >= 0.001 ? 4 : 6)}`;

export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

export const formatScore = (value, isSigned = false) => `${isSigned && value > 0 ? "+" : ""}${value.toFixed(3)}`;
