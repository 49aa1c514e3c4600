// Line charts of the history. The pointer or the arrow keys pick a moment, which all of them then show.

import { byId, html, patch, svg } from "./dom.js";
import { clock, duration, number, percent } from "./format.js";
import { GAP_MS, HISTORY_MS } from "./metrics.js";

// A line is [its field in a point, its label, its colour]. Those in `optional` are listed only if they have data.
const CHARTS = [
  { key: "ttft", title: "Time to first token", format: duration,
    lines: [["ttftMean", "mean", "blue"], ["ttftTail", "p95", "amber"]] },
  { key: "itl", title: "Inter-token latency", format: duration,
    lines: [["itlMean", "mean", "blue"], ["itlTail", "p95", "amber"]] },
  { key: "throughput", title: "Throughput", format: number, lines: [["output", "output tokens/s", "blue"]] },
  { key: "requests", title: "Requests a second", format: number,
    lines: [["succeeded", "served", "green"], ["failed", "failed", "red"]] },
  { key: "hits", title: "Cache hit rate", format: percent, top: 1, lines: [["hitRate", "of prompt tokens", "green"]] },
  { key: "tiers", title: "KV tier fill", format: percent, top: 1, optional: ["host", "disk"],
    lines: [["used", "in use", "blue"], ["device", "device", "cached"], ["host", "host", "green"], ["disk", "disk", "violet"]] },
];
const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [116, 48, 4, 8, 18];
const MINUTE_MS = 60_000;

const container = byId("charts");
let points = [];
let absence = "";
let picked = null;

// The time axis starts at one minute, and grows by minutes as the history does.
function timeAxis() {
  const end = points.at(-1)?.time ?? 0;
  const minutes = Math.max(1, Math.ceil((end - (points[0]?.time ?? 0)) / MINUTE_MS));
  return { end, span: Math.min(minutes * MINUTE_MS, HISTORY_MS) };
}

function roundUp(value) {
  if (!(value > 0)) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value * 0.999);
}

// Each run starts with a segment of no length, so that a lone point shows as a dot.
function trace(field, x, y) {
  let last = -Infinity;
  return points.map((point) => {
    const joined = point.time - last <= GAP_MS;
    last = point[field] == null ? -Infinity : point.time;
    if (point[field] == null) return "";
    const place = `${x(point.time).toFixed(1)} ${y(point[field]).toFixed(1)}`;
    return joined ? `L${place}` : `M${place}h0`;
  }).join("");
}

function plot(chart, lines, width) {
  const { end, span } = timeAxis();
  const values = lines.flatMap(([field]) => points.map((point) => point[field])).filter((value) => value != null);
  const top = chart.top ?? roundUp(Math.max(0, ...values));
  const x = (time) => LEFT + (width - LEFT - RIGHT) * (1 - (end - time) / span);
  const y = (value) => TOP + (HEIGHT - TOP - BOTTOM) * (1 - value / top);
  const frame = { viewBox: `0 0 ${width} ${HEIGHT}`, height: HEIGHT, "aria-hidden": true };
  if (!values.length) return svg("svg", frame, svg("text", { x: width / 2, y: HEIGHT / 2, class: "middle" }, absence));
  return svg("svg", frame,
    [0, top / 2, top].map((value) => [
      svg("line", { class: "rule", x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
      svg("text", { class: "end", x: LEFT - 6, y: y(value) + 4 }, value ? chart.format(value) : "0"),
    ]),
    svg("text", { x: LEFT, y: HEIGHT - 2 }, `${span / MINUTE_MS} min ago`),
    svg("text", { class: "end", x: width - RIGHT, y: HEIGHT - 2 }, "now"),
    lines.map(([field, , colour]) => svg("path", { class: `trace c-${colour}`, d: trace(field, x, y) })).reverse(),
    picked && svg("line", { class: "cursor", x1: x(picked.time), x2: x(picked.time), y1: TOP, y2: y(0) }));
}

function draw() {
  if (!points.includes(picked)) picked = null;
  const shown = picked ?? points.at(-1);
  const width = container.querySelector("svg")?.clientWidth || 280;
  patch(container, CHARTS.map((chart) => {
    const lines = chart.lines.filter(
      ([field]) => !chart.optional?.includes(field) || points.some((point) => point[field] != null));
    return html("figure", { class: "card", "data-key": chart.key, tabindex: 0, "aria-label": chart.title },
      html("div", { class: "heading" }, html("h2", {}, chart.title), picked && html("time", {}, clock(picked.time))),
      html("ul", { class: "legend" }, lines.map(([field, label, colour]) =>
        html("li", { class: `c-${colour}` }, html("b", {}, chart.format(shown?.[field])), ` ${label}`))),
      plot(chart, lines, width));
  }));
}

function pick(point) {
  if (point === picked) return;
  picked = point;
  draw();
}

container.addEventListener("pointermove", (event) => {
  const box = event.target.closest("svg")?.getBoundingClientRect();
  if (!box || !points.length) return pick(null);
  const { end, span } = timeAxis();
  const time = end - span * (1 - (event.clientX - box.left - LEFT) / (box.width - LEFT - RIGHT));
  pick(points.reduce((best, point) => (Math.abs(point.time - time) < Math.abs(best.time - time) ? point : best)));
});
container.addEventListener("pointerleave", () => pick(null));
container.addEventListener("focusout", () => pick(null));
container.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1, Escape: Infinity }[event.key];
  if (!step || event.altKey) return;
  event.preventDefault();
  pick(points[Math.max(0, (picked ? points.indexOf(picked) : points.length) + step)] ?? null);
});

// `reason` stands in a chart that has no data.
export function showCharts(history, reason) {
  points = history.points;
  absence = reason;
  draw();
}
