// Polls the gateway, and hands what it says to the parts of the page.

import { showActivity } from "./activity.js";
import { get, keys, setKey } from "./api.js";
import { showCharts } from "./charts.js";
import { showModels } from "./chat.js";
import { byId, patch } from "./dom.js";
import { clock, count, sum, whole } from "./format.js";
import { showGraph } from "./graph.js";
import { History, parseMetrics } from "./metrics.js";

const POLL_MS = 1000;
// A route that has refused is asked again after this long, or as soon as the keys change.
const REFUSED_MS = 10_000;

// Keeps a route's latest body through an outage, so that the page still shows how things last stood.
class Source {
  status = null;
  body = null;
  retryAt = 0;

  constructor(path, key, parse) {
    Object.assign(this, { path, key, parse });
  }

  get refused() {
    return this.status === 401 || this.status === 403;
  }

  // Why there is no body.
  get absence() {
    if (this.status === null) return "Loading…";
    if (this.status === 0) return "The server does not answer.";
    if (this.status === 401) return `This needs the ${this.key === "api" ? "API" : "admin"} key.`;
    if (this.status === 403) return "The server has no admin key.";
    return `The server answered ${this.status}.`;
  }

  async poll() {
    if (performance.now() < this.retryAt) return;
    const key = keys[this.key];
    const { status, body } = await get(this.path, this.key, this.parse);
    if (key !== keys[this.key]) return;
    this.status = status;
    this.body = this.refused ? null : (body ?? this.body);
    if (this.refused) this.retryAt = performance.now() + REFUSED_MS;
  }
}

const graph = new Source("v1/graph", "admin");
const activity = new Source("v1/activity", "admin");
const metrics = new Source("metrics", "admin", parseMetrics);
const models = new Source("v1/models", "api");
const sources = [graph, activity, metrics, models];
const history = new History();
let lastHeard = null;
let keysOffered = false;

function showKeys(open) {
  byId("keys").hidden = !open;
  byId("keys-toggle").setAttribute("aria-expanded", open);
}

function problems(lost) {
  if (lost) {
    return [`The server does not answer.${lastHeard ? ` This is how it stood at ${clock(lastHeard)}.` : ""} Trying again every second.`];
  }
  const denied = (key) => sources.some((source) => source.key === key && source.status === 401);
  return [
    denied("admin") && (keys.admin ? "The admin key is wrong." : "The graph and its activity need the admin key."),
    denied("api") && (keys.api ? "The API key is wrong." : "The chat needs an API key."),
    graph.status === 403 && "The server has no admin key, so it keeps its graph to itself. Set DYNAMO_ADMIN_KEY when you start it.",
    ...sources.filter((source) => source.status !== null && source.status !== 200 && !source.refused)
      .map(({ path, status }) => (status ? `/${path} answered ${status}.` : `/${path} does not answer.`)),
  ].filter(Boolean);
}

function showStatus() {
  // A proxy in front of a server that is gone answers 502 to 504.
  const lost = sources.some((source) => source.status !== null && !source.refused) &&
    sources.every((source) => source.refused || source.status === 0 || source.status >= 502);
  const notices = problems(lost);
  let [text, tone] = ["Live", "good"];
  if (lost) [text, tone] = ["Disconnected", "bad"];
  else if (notices.length) [text, tone] = ["Limited", "warn"];
  else if (graph.status === null) [text, tone] = ["Connecting", ""];
  patch(byId("status"), text);
  byId("status").className = `pill ${tone}`;
  patch(byId("notice"), notices.join(" "));
  byId("notice").hidden = notices.length === 0;
  document.body.classList.toggle("lost", lost);

  const ready = graph.body && sum(graph.body.nodes, (node) => node.replicas.filter((each) => each.state === "ready").length);
  patch(byId("summary"), lost ? "" : [
    graph.body && `${count(ready, "replica")} ready`,
    history.active !== null && `${count(history.active, "request")} active`,
    history.queued > 0 && `${whole(history.queued)} without a token yet`,
  ].filter(Boolean).join(" · "));

  if (!keysOffered && sources.some((source) => source.status === 401)) {
    keysOffered = true;
    showKeys(true);
  }
}

function render() {
  if (document.hidden) return;
  showStatus();
  showGraph(graph.body, history.nodeRates, graph.absence);
  showCharts(history, metrics.body ? "No data yet" : metrics.absence);
  showActivity(activity.body, graph.body, activity.absence);
  showModels(models.body?.data.map((model) => model.id) ?? [], models.body ? "No model is served" : models.absence);
}

async function poll() {
  const start = performance.now();
  try {
    const time = Date.now();
    await Promise.all(sources.map((source) => source.poll()));
    if (sources.some((source) => source.status === 200)) lastHeard = time;
    history.add(time, metrics.status === 200 ? metrics.body : null, graph.body);
    render();
  } finally {
    setTimeout(poll, Math.max(POLL_MS / 4, start + POLL_MS - performance.now()));
  }
}

byId("admin-key").value = keys.admin;
byId("api-key").value = keys.api;
byId("keys-toggle").addEventListener("click", () => {
  showKeys(byId("keys").hidden);
  byId("admin-key").focus();
});
byId("keys").addEventListener("submit", (event) => {
  event.preventDefault();
  for (const kind of ["admin", "api"]) setKey(kind, byId(`${kind}-key`).value.trim());
  for (const source of sources) Object.assign(source, { retryAt: 0, status: null });
  keysOffered = false;
  showKeys(false);
  byId("keys-toggle").focus();
});
addEventListener("resize", render);
document.addEventListener("visibilitychange", render);
render();
poll();
