// Draws the graph with its replicas and traffic, and lists the replicas of the node that is selected.

import { byId, empty, html, patch, row, svg, table } from "./dom.js";
import { clip, count, number, percent, ratio, shortId, shortModel, sum, whole } from "./format.js";
import { layOut, withTraffic } from "./layout.js";

const [WIDE, NARROW, PADDING, HEAD, LINE, TILE] = [224, 144, 12, 48, 20, 25];
// A node with more replicas than this shows them as tiles, and one with more than MAX_TILES shows only so many.
const [MAX_LINES, MAX_TILES] = [8, 200];
const [MIN_GAP, MAX_GAP, VERTICAL_GAP, MIN_SCALE] = [68, 130, 52, 0.8];

const container = byId("graph");
let shown = null;
let selected = null;

const isWorker = (node) => "model" in node;
const isTiled = (node) => node.replicas.length > MAX_LINES;
const share = (replica, blocks) => Math.min(1, ratio(blocks, replica.kv.total_blocks) ?? 0);
const used = (replica) => share(replica, replica.kv.used_blocks);
const filled = (replica) => share(replica, replica.kv.used_blocks + replica.kv.cached_blocks);
const readiness = (node) => `${node.replicas.filter((replica) => replica.state === "ready").length}/${node.wanted}`;

function describe(replica) {
  const kv = replica.kv.total_blocks ? `, ${percent(used(replica))} of KV in use` : "";
  return `${replica.id}: ${replica.state}, ${replica.active_requests} active${kv}`;
}

function measure(node) {
  const width = isWorker(node) || isTiled(node) ? WIDE : NARROW;
  const columns = isTiled(node) ? Math.floor((width - 2 * PADDING) / TILE) : 1;
  const rows = Math.max(1, Math.ceil(Math.min(node.replicas.length, MAX_TILES) / columns));
  const footer = isWorker(node) || node.crash_loop ? LINE : 0;
  return { name: node.name, node, columns, width, height: HEAD + rows * LINE + footer + 8 };
}

function replicaLine(replica, index, { node, width }) {
  const [left, length] = [76, width - 76 - 70];
  const bar = (name, part) => svg("rect", { class: name, x: left, y: 5, width: length * part, height: 8, rx: 2 });
  const load = node.kind === "planner" ? "ready" : `${number(replica.active_requests)} active`;
  return svg("g", { class: `replica ${replica.state}`, transform: `translate(0 ${HEAD + index * LINE})` },
    svg("title", {}, describe(replica)),
    svg("circle", { cx: PADDING + 4, cy: 9, r: 3.5 }),
    svg("text", { x: PADDING + 13, y: 13 }, shortId(replica.id)),
    replica.kv.total_blocks > 0 && [bar("track", 1), bar("cached", filled(replica)), bar("used", used(replica))],
    svg("text", { class: "end", x: width - PADDING, y: 13 }, replica.state === "ready" ? load : replica.state));
}

function replicaTile(replica, index, { columns }) {
  const [width, height] = [TILE - 3, LINE - 3];
  const bar = (name, part) => svg("rect", { class: name, x: 1, y: height - 5, width: (width - 2) * part, height: 4 });
  const [x, y] = [PADDING + (index % columns) * TILE, HEAD + Math.floor(index / columns) * LINE];
  return svg("g", { class: `replica tile ${replica.state}`, transform: `translate(${x} ${y})` },
    svg("title", {}, describe(replica)),
    svg("rect", { class: "outline", width, height, rx: 2 }),
    bar("track", 1), bar("cached", filled(replica)), bar("used", used(replica)),
    svg("text", { class: "middle", x: width / 2, y: 10 }, replica.active_requests > 99 ? "99+" : replica.active_requests));
}

function footer(node) {
  if (node.crash_loop) return "crash loop";
  const kv = ratio(sum(node.replicas, (each) => each.kv.used_blocks), sum(node.replicas, (each) => each.kv.total_blocks));
  const parts = [`${number(sum(node.replicas, (each) => each.active_requests))} active`];
  if (kv != null) parts.push(`KV ${percent(kv)}`);
  if (node.restarts) parts.push(count(node.restarts, "restart"));
  return parts.join(" · ");
}

function drawNode(box) {
  const { node, width, height } = box;
  const subtitle = [node.kind, shortModel(node.model)].filter(Boolean).join(" · ");
  const attributes = {
    class: node.crash_loop ? "node failing" : "node",
    "data-key": node.name,
    transform: `translate(${box.x} ${box.y})`,
    role: "button",
    tabindex: 0,
    "aria-pressed": node.name === selected,
    "aria-label": `${node.name}, ${readiness(node)} ready, ${footer(node)}`,
  };
  return svg("g", attributes,
    svg("title", {}, [node.name, node.model].filter(Boolean).join(": ")),
    svg("rect", { class: "box", width, height, rx: 8 }),
    svg("text", { class: "name", x: PADDING, y: 22 }, clip(node.name, Math.floor((width - 64) / 8.5))),
    svg("text", { class: "end", x: width - PADDING, y: 22 }, readiness(node)),
    svg("text", { x: PADDING, y: 38 }, clip(subtitle, Math.floor((width - 2 * PADDING) / 6.4))),
    node.replicas.slice(0, MAX_TILES).map((each, index) => (isTiled(node) ? replicaTile : replicaLine)(each, index, box)),
    !node.replicas.length && svg("text", { x: PADDING, y: HEAD + 13 }, node.wanted ? "no replica is up" : "scaled to zero"),
    (isWorker(node) || node.crash_loop) && svg("text", { class: "footer", x: PADDING, y: height - 11 }, footer(node)));
}

function drawEdge({ from, to, rate, path }) {
  const thickness = 1.5 + Math.min(3, Math.log10(1 + rate) * 1.2);
  return svg("path", { class: rate > 0 ? "edge busy" : "edge", d: path, "stroke-width": thickness.toFixed(1), "marker-end": "url(#arrow)" },
    svg("title", {}, `${from} → ${to}`));
}

const drawRate = ({ rate, label: [x, y] }) =>
  rate > 0 && svg("g", { class: "rate", transform: `translate(${x} ${y})` },
    svg("title", {}, "Sequences a second, estimated from what each node receives"),
    svg("rect", { x: -23, y: -9, width: 46, height: 18, rx: 9 }),
    svg("text", { class: "middle", y: 4 }, `${number(rate >= 10 ? Math.round(rate) : Number(rate.toFixed(1)))}/s`));

// Runs to the right if that fits, with as much room between layers as there is, and otherwise downwards.
function fit(boxes, edges, room) {
  const tight = layOut(boxes, edges, false, MIN_GAP);
  if (tight.width * MIN_SCALE > room) return layOut(boxes, edges, true, VERTICAL_GAP);
  const gaps = new Set(tight.boxes.map((box) => box.x)).size - 1;
  return layOut(boxes, edges, false, Math.min(MAX_GAP, MIN_GAP + Math.max(0, room - tight.width) / (gaps || 1)));
}

function drawing(graph, nodeRates) {
  const names = new Set(graph.nodes.map((node) => node.name));
  const edges = withTraffic(graph.nodes, graph.edges.filter(({ from, to }) => names.has(from) && names.has(to)), nodeRates);
  const room = container.clientWidth;
  const plan = fit(graph.nodes.map(measure), edges, room);
  const scale = Math.max(MIN_SCALE, Math.min(1, room / plan.width));
  const size = { width: Math.floor(plan.width * scale), height: Math.ceil(plan.height * scale) };
  const arrow = { id: "arrow", markerUnits: "userSpaceOnUse", markerWidth: 9, markerHeight: 10, refX: 8, refY: 5, orient: "auto" };
  return svg("svg", { viewBox: `0 0 ${plan.width} ${plan.height}`, ...size },
    svg("marker", arrow, svg("path", { d: "M0 0 9 5 0 10z" })),
    svg("g", {}, plan.edges.map(drawEdge), plan.edges.map(drawRate)),
    plan.boxes.map(drawNode));
}

function replicaTable(node) {
  const tier = (name) => ({ kv }) => kv.tiers?.[name]?.total_blocks ? percent(kv.tiers[name].stored_blocks / kv.tiers[name].total_blocks) : null;
  const blocks = (field) => ({ kv }) => (kv.total_blocks ? whole(kv[field]) : null);
  const columns = [
    ["Replica", (replica) => replica.id],
    ["State", (replica) => replica.state],
    ["Host", (replica) => replica.host],
    ["Process", (replica) => replica.pid || null],
    ["Engine", (replica) => replica.engine?.name],
    ["Active", (replica) => whole(replica.active_requests)],
    ["Blocks in use", blocks("used_blocks")],
    ["Cached", blocks("cached_blocks")],
    ["Pool", blocks("total_blocks")],
    ["Host tier", tier("host")],
    ["Disk tier", tier("disk")],
    ["Weights from", (replica) => replica.weights],
  ].filter(([, cell]) => node.replicas.some((replica) => cell(replica) != null));
  const facts = [node.model, `${readiness(node)} ready`, count(node.restarts, "restart")].filter(Boolean);
  return [
    html("h3", {}, node.name, " ", html("span", { class: "muted" }, facts.join(" · "))),
    node.last_failure ? html("p", { class: "error" }, `Last failure: ${node.last_failure}`) : null,
    columns.length > 0 && table(`Replicas of ${node.name}`, columns.map(([heading]) => heading),
      node.replicas.map((replica) => row(columns.map(([, cell]) => cell(replica) ?? "–")))),
  ];
}

function draw() {
  const { graph, nodeRates, reason } = shown;
  const node = graph?.nodes.find((each) => each.name === selected);
  const drawn = graph?.nodes.length > 0;
  patch(container, drawn ? drawing(graph, nodeRates) : empty(reason));
  patch(byId("replicas"), node ? replicaTable(node) : drawn && html("p", { class: "hint" }, "Select a node to list its replicas."));
}

function select(event) {
  const name = event.target.closest(".node")?.dataset.key;
  if (name === undefined) return;
  event.preventDefault();
  selected = name === selected ? null : name;
  draw();
}

container.addEventListener("click", select);
container.addEventListener("keydown", (event) => {
  if (event.key === "Enter" || event.key === " ") select(event);
});

// `reason` stands in for a graph that is null.
export function showGraph(graph, nodeRates, reason) {
  shown = { graph, nodeRates, reason };
  draw();
}
