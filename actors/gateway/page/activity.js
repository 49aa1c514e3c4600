// Lists the recent requests and the planner's decisions.

import { byId, empty, html, patch, svg } from "./dom.js";
import { clock, duration, shortId, shortModel, sum, whole } from "./format.js";
import { explainRouting } from "./routing.js";

const PHASES = [["queue", "amber"], ["encode", "violet"], ["prefill", "blue"], ["transfer", "pink"], ["decode", "green"]];
const COLUMNS = [["time", "Arrived"], ["model", "Model"], ["tokens", "Tokens in → out"], ["ttft", "TTFT"], ["total", "Total"], ["bar", "Phases"]];
// Rows stand still for this long after the pointer has moved over them, so that a click hits the one that was meant.
const AIMING_MS = 2000;

const container = byId("requests");
let requests = [];
let nodeOf = new Map();
let absence = "";
let opened = null;
let aimedAt = -Infinity;

// Clients may choose their ids, so an id alone need not be unique.
const keyOf = (request) => `${request.time_ms} ${request.total_ms} ${request.id}`;
const nameOf = (id) => `${nodeOf.get(id) ?? "worker"} ${shortId(id)}`;
const phasesOf = (request) =>
  PHASES.map(([name, colour]) => ({ name, colour, ms: request.phases_ms?.[name] })).filter((phase) => phase.ms > 0);

function phaseBar(request, longest) {
  const phases = phasesOf(request);
  const label = phases.map(({ name, ms }) => `${name} ${duration(ms)}`).join(", ");
  let x = 0;
  return svg("svg", { class: "bar", viewBox: "0 0 100 1", preserveAspectRatio: "none", role: "img", "aria-label": label || "no phases" },
    svg("title", {}, label),
    phases.map(({ colour, ms }) => {
      const width = (100 * ms) / longest;
      x += width;
      return svg("rect", { class: `c-${colour}`, x: x - width, width, height: 1 });
    }));
}

const phaseTotal = (request) => sum(phasesOf(request), (phase) => phase.ms);

function details(request) {
  const facts = [
    ["Id", request.id],
    ["Model", request.model],
    ["Endpoint", request.endpoint],
    ["Tenant", request.tenant],
    ["Error", request.error_type],
    ["Tokens", `${whole(request.prompt_tokens)} in (${whole(request.cached_tokens)} cached), ${whole(request.completion_tokens)} out`],
    ["Prefill", request.prefill_worker && nameOf(request.prefill_worker)],
    ["Decode", request.decode_worker && nameOf(request.decode_worker)],
  ].filter(([, value]) => value);
  return html("div", { class: "details" },
    phaseTotal(request) > 0 && phaseBar(request, phaseTotal(request)),
    html("ul", { class: "legend" }, phasesOf(request).map(({ name, colour, ms }) =>
      html("li", { class: `c-${colour}` }, `${name} `, html("b", {}, duration(ms))))),
    html("dl", {}, facts.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)))),
    explainRouting(request, nameOf));
}

function requestRow(request, longest, tabStop) {
  const key = keyOf(request);
  return html("li", { "data-key": key },
    html("button", { type: "button", class: "request", "aria-expanded": key === opened, tabindex: key === tabStop ? 0 : -1 },
      html("time", { class: "time" }, clock(request.time_ms)),
      html("span", { class: "model" },
        request.status === "error" && html("span", { class: "pill bad" }, request.error_type || "error"),
        request.tenant ? html("span", { class: "muted" }, `${request.tenant} · `) : null, shortModel(request.model)),
      html("span", { class: "tokens" }, `${whole(request.prompt_tokens)} → ${whole(request.completion_tokens)}`),
      html("span", { class: "ttft" }, duration(request.ttft_ms)),
      html("span", { class: "total" }, duration(request.total_ms)),
      phaseBar(request, longest)),
    key === opened && details(request));
}

function draw() {
  const longest = Math.max(...requests.map(phaseTotal));
  patch(container, requests.length === 0 ? empty(absence) : [
    html("div", { class: "request columns", "aria-hidden": true }, COLUMNS.map(([name, text]) => html("span", { class: name }, text))),
    html("ol", {}, requests.map((request) => requestRow(request, longest, opened ?? keyOf(requests[0])))),
  ]);
}

container.addEventListener("pointermove", () => {
  aimedAt = performance.now();
});
container.addEventListener("click", (event) => {
  const item = event.target.closest("button.request")?.parentElement;
  if (!item) return;
  opened = item.dataset.key === opened ? null : item.dataset.key;
  draw();
  item.scrollIntoView({ block: "nearest" });
});
// The list is one stop for Tab, and the arrow keys move within it.
container.addEventListener("keydown", (event) => {
  const buttons = [...container.querySelectorAll("button.request")];
  const at = buttons.indexOf(event.target);
  const to = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: buttons.length - 1 }[event.key];
  if (event.key === "Escape") {
    container.querySelector("[aria-expanded=true]")?.focus();
    opened = null;
    draw();
  } else if (at >= 0 && to !== undefined) {
    event.preventDefault();
    buttons[to]?.focus();
  }
});
patch(byId("phases"), PHASES.map(([name, colour]) => html("li", { class: `c-${colour}` }, name)));

// What was done comes before the first colon, and the reason after it.
function decisionRow({ time_ms, text }) {
  const [action, ...reason] = text.split(": ");
  return html("li", { "data-key": time_ms },
    html("time", {}, clock(time_ms)),
    html("div", {}, html("p", {}, action), html("p", { class: "hint" }, reason.join(": "))));
}

function showDecisions(decisions, reason) {
  patch(byId("decisions"), decisions.length === 0 ? empty(reason) : html("ol", {}, decisions.map(decisionRow)));
}

// `reason` stands in for an activity that is null.
export function showActivity(activity, graph, reason) {
  if (!activity) opened = null;
  const reading = opened !== null || performance.now() - aimedAt < AIMING_MS || container.querySelector(":focus-visible");
  const held = Boolean(activity && requests.length && reading);
  byId("held").hidden = !held;
  if (!held) {
    requests = activity?.requests ?? [];
    nodeOf = new Map(graph?.nodes.flatMap((node) => node.replicas.map((replica) => [replica.id, node.name])));
    absence = activity ? "No request has ended yet. Send one from the chat." : reason;
    draw();
  }
  const unplanned = graph && !graph.nodes.some((node) => node.kind === "planner");
  const quiet = unplanned ? "This graph has no planner." : "The planner has changed nothing yet.";
  showDecisions(activity?.decisions ?? [], activity ? quiet : reason);
}
