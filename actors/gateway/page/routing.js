// Says why a request went where it did.

import { html, row, table } from "./dom.js";
import { count, duration, number, whole } from "./format.js";

const POLICY_AIMS = new Map([
  ["cost", "the lowest predicted cost"],
  ["product", "the lowest product of prompt work and batch size"],
  ["dynamo", "the lowest cost in blocks to compute and blocks in use"],
  ["least-loaded", "the least load"],
]);
const TASKS = { aggregated: "prefill and decode", prefill: "prefill", decode: "decode" };

const seconds = (value) => duration(value * 1000);
const cost = (routing, value) => (routing.policy === "cost" ? seconds(value) : number(value));
const aim = ({ policy }) => POLICY_AIMS.get(policy) ?? "the lowest cost";

function whyChosen(routing, chosen, nameOf) {
  const others = routing.candidates.filter((each) => each.task === chosen.task && each !== chosen);
  const open = others.filter((each) => !each.full).sort((a, b) => a.cost - b.cost);
  const lead = `For ${TASKS[chosen.task] ?? chosen.task}, ${nameOf(chosen.worker_id)}`;
  if (!others.length) return `${lead} was the only candidate.`;
  if (!open.length) return `${lead} was the only one of ${others.length + 1} with room.`;
  if (routing.policy === "round-robin") return `${lead} was next in turn.`;
  if (routing.policy === "random") return `${lead} was drawn at random.`;
  const [own, next] = [cost(routing, chosen.cost), cost(routing, open[0].cost)];
  if (chosen.cost === open[0].cost) return `${lead} tied for ${aim(routing)} (${own}), and it was its turn.`;
  if (chosen.cost > open[0].cost) return `${lead} was chosen at a cost of ${own}, though the lowest was ${next}.`;
  return `${lead} had ${aim(routing)}: ${own}, against ${next} for ${nameOf(open[0].worker_id)}.`;
}

function whichWay(routing, split) {
  if (routing.aggregated_seconds == null || routing.disaggregated_seconds == null) return null;
  const [alone, paired] = [seconds(routing.aggregated_seconds), seconds(routing.disaggregated_seconds)];
  return split
    ? `A prefill worker was used, at a predicted cost of ${paired} against ${alone} without one.`
    : `No prefill worker was used, at a predicted cost of ${alone} against ${paired} with one.`;
}

function sentences(request, nameOf) {
  const { routing } = request;
  if (!routing) {
    return [request.status === "error" ? "It ended before a routing decision came back." : "No routing decision was recorded."];
  }
  const chosen = (routing.candidates ?? []).filter((each) => each.chosen).sort((a, b) => b.task.localeCompare(a.task));
  const workers = [...new Set([request.prefill_worker, request.decode_worker].filter(Boolean))];
  const split = chosen.length ? chosen.some((each) => each.task === "prefill") : workers.length > 1;
  const reasons = chosen.length
    ? chosen.map((each) => whyChosen(routing, each, nameOf))
    : [`The ${routing.policy} policy sent it to ${workers.map(nameOf).join(", then ") || "a worker"}.`];
  const overlap = routing.overlap_blocks ?? chosen[0]?.overlap_blocks;
  const blocks = count(routing.prompt_blocks, "block");
  return [
    ...reasons,
    overlap != null && routing.prompt_blocks > 0 && `The router expected ${overlap ? whole(overlap) : "none"} of the prompt's ${blocks} to be cached.`,
    whichWay(routing, split),
    routing.queue_time_ms >= 1 && `It waited ${duration(routing.queue_time_ms)} in the router's queue.`,
    request.failovers > 0 && `It failed over ${count(request.failovers, "time")}.`,
    request.moves > 0 && `It was moved ${count(request.moves, "time")} from a draining worker.`,
  ];
}

function candidateTable(routing, nameOf) {
  const restorable = [["Host", "host_blocks"], ["Disk", "disk_blocks"], ["Peer", "peer_blocks"]]
    .filter(([, field]) => routing.candidates.some((each) => each[field]));
  const blocks = [["Cached blocks", "overlap_blocks"], ...restorable];
  const ranked = [...routing.candidates].sort((a, b) => b.chosen - a.chosen || a.task.localeCompare(b.task) || a.cost - b.cost);
  return table("Candidates", ["Worker", "Outcome", "Task", "Cost", ...blocks.map(([heading]) => heading)], ranked.map((each) => row(
    [nameOf(each.worker_id), each.chosen ? "chosen" : each.full ? "full" : "", TASKS[each.task] ?? each.task,
      cost(routing, each.cost), ...blocks.map(([, field]) => whole(each[field]))],
    { class: each.chosen ? "chosen" : null })));
}

// `nameOf` gives the name of a worker from its id.
export function explainRouting(request, nameOf) {
  const { routing } = request;
  const reason = html("p", { class: "reason" }, sentences(request, nameOf).filter(Boolean).join(" "));
  if (!routing) return reason;
  if (!routing.candidates?.length) return [reason, html("p", { class: "hint" }, "Candidates are recorded only while this page is open.")];
  return [reason, candidateTable(routing, nameOf), html("p", { class: "hint" }, `Policy: ${routing.policy}. Costs compare only within one task.`)];
}
