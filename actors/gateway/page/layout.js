// Places a graph's nodes in layers along its edges, and estimates the traffic on those.

import { sum } from "./format.js";

const [MARGIN, SPACING, LANE] = [4, 18, 22];

// A node's layer is the length of the longest path to it. The rounds are bounded in case the edges have a cycle.
function layerNumbers(nodes, edges) {
  const layer = new Map(nodes.map((node) => [node.name, 0]));
  for (let round = 0; round < nodes.length; ++round) {
    for (const { from, to } of edges) layer.set(to, Math.max(layer.get(to), layer.get(from) + 1));
  }
  return layer;
}

// `boxes` have a name, a width and a height. Returns the drawing's size, the boxes with x and y, and the edges with a path
// and a place for a label. Layers are `gap` apart and run to the right, or downwards if `vertical`.
export function layOut(boxes, edges, vertical, gap) {
  const layerOf = layerNumbers(boxes, edges);
  const point = (along, across) => (vertical ? [across, along] : [along, across]);
  const slots = new Map(boxes.map((box) => {
    const [length, breadth] = point(box.width, box.height);
    return [box.name, { box, length, breadth, layer: layerOf.get(box.name), sources: [] }];
  }));
  const all = [...slots.values()];

  // An edge that skips layers gets a lane in each, so that it passes beside their nodes.
  const routes = edges.map((edge) => {
    const route = [slots.get(edge.from)];
    for (let layer = layerOf.get(edge.from) + 1; layer < layerOf.get(edge.to); ++layer) {
      route.push({ length: 0, breadth: LANE, layer, sources: [] });
    }
    all.push(...route.slice(1));
    route.push(slots.get(edge.to));
    route.slice(1).forEach((slot, index) => slot.sources.push(route[index]));
    return route;
  });

  const numbers = [...new Set(all.map((slot) => slot.layer))].sort((a, b) => a - b);
  const layers = numbers.map((number) => all.filter((slot) => slot.layer === number));
  const breadthOf = (layer) => sum(layer, (slot) => slot.breadth + SPACING) - SPACING;
  const breadth = Math.max(...layers.map(breadthOf)) + 2 * MARGIN;
  let along = MARGIN;
  for (const layer of layers) {
    const pull = (slot) => sum(slot.sources, (source) => source.middle) / (slot.sources.length || 1);
    layer.sort((a, b) => pull(a) - pull(b));
    const length = Math.max(...layer.map((slot) => slot.length));
    let across = (breadth - breadthOf(layer)) / 2;
    for (const slot of layer) {
      Object.assign(slot, { start: along, end: along + length, middle: across + slot.breadth / 2 });
      across += slot.breadth + SPACING;
    }
    along += length + gap;
  }

  const [width, height] = point(along - gap + MARGIN, breadth);
  return {
    width,
    height,
    boxes: [...slots.values()].map((slot) => {
      const [x, y] = point(slot.start, slot.middle - slot.breadth / 2);
      return { ...slot.box, x, y };
    }),
    edges: routes.map((route, index) => {
      const [first, second] = route;
      const curves = route.slice(1).map((to, step) => {
        const from = route[step];
        const half = (from.end + to.start) / 2;
        return `L${point(from.end, from.middle)}C${point(half, from.middle)} ${point(half, to.middle)} ${point(to.start, to.middle)}`;
      });
      const label = second.box
        ? point((first.end + second.start) / 2, (first.middle + second.middle) / 2)
        : point((second.start + second.end) / 2, second.middle);
      return { ...edges[index], path: `M${point(first.start + first.length, first.middle)}${curves.join("")}`, label };
    }),
  };
}

// Returns the edges, each with a `rate`, which is null if unknown. The server counts what a node receives and not whence,
// so a node's rate is shared out: first to the latest layers before it, as far as they have passed on, and the rest to
// the earliest. A node that counts nothing, such as a stage, is taken to receive what the nodes after it do.
export function withTraffic(nodes, edges, nodeRates) {
  const layerOf = layerNumbers(nodes, edges);
  const rates = new Map(nodeRates);
  const backwards = nodes.map((node) => node.name).sort((a, b) => layerOf.get(b) - layerOf.get(a));
  const result = edges.map((edge) => ({ ...edge, rate: null }));
  if (!nodeRates.size) return result;
  const unspent = new Map(nodeRates);
  for (const name of backwards) {
    if (!rates.has(name)) rates.set(name, sum(result, (edge) => (edge.from === name ? edge.rate : 0)));
    const incoming = result.filter((edge) => edge.to === name).sort((a, b) => layerOf.get(b.from) - layerOf.get(a.from));
    let left = rates.get(name);
    incoming.forEach((edge, index) => {
      const edgesLeft = incoming.length - index;
      edge.rate = edgesLeft === 1 ? left : Math.min(left, unspent.get(edge.from) ?? left / edgesLeft);
      left -= edge.rate;
      if (unspent.has(edge.from)) unspent.set(edge.from, Math.max(0, unspent.get(edge.from) - edge.rate));
    });
  }
  return result;
}
