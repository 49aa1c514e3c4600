// Turns successive readings of /metrics into rates and latencies over time.

import { ratio, sum } from "./format.js";

export const HISTORY_MS = 300_000;
// Readings further apart than this are not compared, and their points are not joined.
export const GAP_MS = 10_000;
// Each point covers this long, since one second holds too few requests for a steady figure.
const WINDOW_MS = 5000;

const TTFT = "dynamo_frontend_time_to_first_token_seconds";
const ITL = "dynamo_frontend_inter_token_latency_seconds";
const ENDED = "dynamo_frontend_requests_total";
const OUTPUT = "dynamo_frontend_output_tokens_total";
const PROMPT = "dynamo_frontend_input_sequence_tokens_sum";
const CACHED = "dynamo_frontend_cached_tokens_sum";
const RECEIVED = "dynamo_component_requests_total";
const ACTIVE = "dynamo_frontend_active_requests";
const QUEUED = "dynamo_frontend_queued_requests";
const HISTOGRAMS = [TTFT, ITL].flatMap((name) => [`${name}_sum`, `${name}_count`, `${name}_bucket`]);
const WANTED = new Set([...HISTOGRAMS, ENDED, OUTPUT, PROMPT, CACHED, RECEIVED, ACTIVE, QUEUED]);

// Returns the series that the page uses, as a map from a series' text to its {name, labels, value}.
export function parseMetrics(text) {
  const reading = new Map();
  for (const line of text.split("\n")) {
    const name = /^\w*/.exec(line)[0];
    if (!WANTED.has(name)) continue;
    const series = line.slice(0, line.lastIndexOf(" "));
    const labels = {};
    for (const [, label, value] of series.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/gs)) {
      labels[label] = value.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));
    }
    reading.set(series, { name, labels, value: Number(line.slice(series.length)) });
  }
  return reading;
}

function increases(before, after) {
  return [...after].flatMap(([series, { name, labels, value }]) => {
    // A replica that comes into view may have been counting for long. The gateway's own series start at zero.
    const earlier = before.get(series)?.value ?? (name === RECEIVED ? value : 0);
    return value > earlier ? [{ name, labels, value: value - earlier }] : [];
  });
}

const total = (samples, name) => sum(samples, (sample) => (sample.name === name ? sample.value : 0));

function totalsBy(samples, name, label) {
  const totals = new Map();
  for (const { labels, value } of samples.filter((sample) => sample.name === name)) {
    totals.set(labels[label], (totals.get(labels[label]) ?? 0) + value);
  }
  return totals;
}

const meanMs = (samples, name) => ratio(1000 * total(samples, `${name}_sum`), total(samples, `${name}_count`));

// Interpolates within a bucket, as Prometheus does. `reading` supplies the bounds of the buckets that have not grown.
function quantileMs(samples, reading, name, part) {
  const counts = totalsBy(samples, `${name}_bucket`, "le");
  const rank = part * (counts.get("+Inf") ?? 0);
  if (!rank) return null;
  const bounds = [...totalsBy(reading, `${name}_bucket`, "le").keys()].filter((bound) => bound !== "+Inf");
  let [lower, below] = [0, 0];
  for (const bound of bounds.sort((a, b) => a - b)) {
    const within = counts.get(bound) ?? 0;
    if (within >= rank) return 1000 * (lower + ((bound - lower) * (rank - below)) / (within - below));
    [lower, below] = [Number(bound), within];
  }
  return 1000 * lower;
}

function tierFill(graph) {
  const pools = (graph?.nodes ?? []).flatMap((node) => node.replicas.map((replica) => replica.kv));
  const device = (blocks) => ratio(sum(pools, blocks), sum(pools, (kv) => kv.total_blocks));
  const tier = (name) =>
    ratio(sum(pools, (kv) => kv.tiers?.[name]?.stored_blocks), sum(pools, (kv) => kv.tiers?.[name]?.total_blocks));
  return {
    used: device((kv) => kv.used_blocks),
    device: device((kv) => kv.used_blocks + kv.cached_blocks),
    host: tier("host"),
    disk: tier("disk"),
  };
}

export class History {
  points = [];
  // Sequences a second that each node receives, by its name.
  nodeRates = new Map();
  active = null;
  queued = null;
  #previous = null;
  #steps = [];

  // `reading` is null for a poll that failed.
  add(time, reading, graph) {
    const previous = this.#previous;
    const current = reading ? [...reading.values()] : [];
    this.#previous = reading && { time, reading };
    this.active = reading && total(current, ACTIVE);
    this.queued = reading && total(current, QUEUED);
    this.points = this.points.filter((point) => point.time > time - HISTORY_MS);
    if (!reading || !previous || time <= previous.time || time - previous.time > GAP_MS) {
      this.#steps = [];
      this.nodeRates = new Map();
      this.points.push({ time });
      return;
    }
    this.#steps = this.#steps.filter((step) => step.start > time - WINDOW_MS);
    this.#steps.push({ start: previous.time, samples: increases(previous.reading, reading) });
    const samples = this.#steps.flatMap((step) => step.samples);
    const seconds = (time - this.#steps[0].start) / 1000;
    const ended = totalsBy(samples, ENDED, "status");
    this.nodeRates = new Map([...totalsBy(current, RECEIVED, "node").keys()].map((node) => [node, 0]));
    for (const [node, received] of totalsBy(samples, RECEIVED, "node")) this.nodeRates.set(node, received / seconds);
    this.points.push({
      time,
      ttftMean: meanMs(samples, TTFT),
      ttftTail: quantileMs(samples, current, TTFT, 0.95),
      itlMean: meanMs(samples, ITL),
      itlTail: quantileMs(samples, current, ITL, 0.95),
      output: total(samples, OUTPUT) / seconds,
      succeeded: (ended.get("success") ?? 0) / seconds,
      failed: (ended.get("error") ?? 0) / seconds,
      hitRate: ratio(total(samples, CACHED), total(samples, PROMPT)),
      ...tierFill(graph),
    });
  }
}
