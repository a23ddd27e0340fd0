// The view of one graph: a box for each partition, or with "ops", each op inside its partition.

const canvas = d3.select("#canvas");
const KERNEL_HUES = [32, 50, 14, 85];
const CHARACTER_WIDTH = 7.3;
const TITLE_HEIGHT = 16;
const MOST_OPS_AT_FIRST = 16;
const PAN_KEYS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

// `shown[k]` is the range of fold k that is in view.
const state = { position: null, graph: null, shown: [] };
const zoom = d3.zoom().scaleExtent([0.02, 4]).on("zoom", ({ transform }) => byId("picture").setAttribute("transform", transform));

/** The boxes that stand for hidden ranges, and for each hidden partition the id of its box. */
function foldedBoxes() {
  const boxes = [];
  const boxOf = new Map();
  state.graph.folds.forEach((ranges, fold) => {
    const shown = state.shown[fold];
    const sides = [
      ["earlier", ranges.slice(0, shown), shown - 1],
      ["later", ranges.slice(shown + 1), shown + 1],
    ];
    for (const [side, hidden, next] of sides.filter(([, hidden]) => hidden.length)) {
      const [start, stop] = [hidden[0][0], hidden.at(-1)[1]];
      const label = `${hidden.length} ${side} block${hidden.length > 1 ? "s" : ""} folded`;
      const id = `fold ${fold} ${side}`;
      boxes.push({ id, fold, next, label, detail: `partitions ${start} to ${stop - 1}; click to step` });
      for (let number = start; number < stop; number++) boxOf.set(number, id);
    }
  });
  return [boxes, boxOf];
}

/** Lays out the partitions that do work. An edge passes through the views between them. */
function layOutPartitions() {
  const { partitions } = state.graph;
  const layout = new dagre.graphlib.Graph();
  layout.setGraph({ nodesep: 14, ranksep: 9, edgesep: 5, marginx: 12, marginy: 12 });
  const [boxes, boxOf] = foldedBoxes();
  const addBox = (id, box) => layout.setNode(id, { ...box, width: box.label.length * 11.5 + 16, height: 24 });
  const sources = ([number, name]) => {
    if (number === null) return [];
    const { kind, nodes } = partitions[number];
    return kind === "meta" ? nodes.find((node) => node.name === name).inputs.flatMap(sources) : [number];
  };
  const idOf = (number) => boxOf.get(number) ?? `partition ${number}`;
  for (const box of boxes) addBox(box.id, { ...box, op: box.detail, detail: "" });
  partitions.forEach(({ kind, name, nodes }, number) => {
    if (kind === "meta") return;
    const timing = timings[state.position].get(number);
    const title = timing?.cost.name ?? name ?? nodes[0].op;
    const label = `${title.length > 24 ? `${title.slice(0, 23)}…` : title} ${timing?.time ?? ""}`;
    if (!boxOf.has(number)) addBox(idOf(number), { number, label, op: `${number}: ${title}` });
    for (const source of nodes.flatMap((node) => node.inputs).flatMap(sources)) {
      if (idOf(source) !== idOf(number)) layout.setEdge(idOf(source), idOf(number), {});
    }
  });
  return layout;
}

function layOutOps() {
  const { partitions, inputs, outputs } = state.graph;
  const layout = new dagre.graphlib.Graph({ compound: true });
  layout.setGraph({ nodesep: 14, ranksep: 22, edgesep: 8, marginx: 16, marginy: 16 + TITLE_HEIGHT });
  const addBox = (id, box) => {
    const width = Math.max(box.label.length * CHARACTER_WIDTH, box.detail.length * 6.1, 72) + 18;
    layout.setNode(id, { ...box, width, height: 36 });
  };
  const [boxes, boxOf] = foldedBoxes();
  for (const box of boxes) addBox(box.id, box);

  // Inputs and outputs are drawn inside each partition that has them, which keeps their edges short.
  const addTerminal = (id, number, label, detail) => {
    addBox(id, { label, detail, owner: number, classes: "terminal" });
    if (number !== null) layout.setParent(id, `partition ${number}`);
    return id;
  };
  const idOf = ([number, name], reader) =>
    number === null ? addTerminal(`input ${reader} ${name}`, reader, name, inputs[name]) : boxOf.get(number) ?? `${number} ${name}`;
  partitions.forEach((partition, number) => {
    if (boxOf.has(number)) {
      const sources = partition.nodes.flatMap((node) => node.inputs);
      for (const source of sources.filter(([from]) => from !== null && boxOf.get(from) !== boxOf.get(number))) {
        layout.setEdge(idOf(source), boxOf.get(number), {});
      }
      return;
    }
    layout.setNode(`partition ${number}`, { number });
    for (const node of partition.nodes) {
      const [id, label] = [`${number} ${node.name}`, node.clone ? `${node.name} (clone)` : node.name];
      addBox(id, { label, detail: node.type, owner: number, op: node.op, classes: node.clone ? "clone" : "" });
      layout.setParent(id, `partition ${number}`);
      for (const source of node.inputs) layout.setEdge(idOf(source, number), id, {});
    }
  });
  outputs.forEach((source, position) => {
    if (boxOf.has(source[0])) return;
    layout.setEdge(idOf(source, null), addTerminal(`output ${position}`, source[0], `output ${position}`, ""), {});
  });
  return layout;
}

function drawBox(box, classes) {
  const corner = { x: box.x - box.width / 2, y: box.y - box.height / 2 };
  return svg(
    "g",
    { class: classes },
    svg("title", {}, box.op ?? box.label),
    svg("rect", { ...corner, width: box.width, height: box.height, rx: 5 }),
    svg("text", { x: box.x, y: box.y + (box.detail ? -2 : box.height > 30 ? 4 : 6) }, box.label),
    ...(box.detail ? [svg("text", { x: box.x, y: box.y + 11, class: "detail" }, box.detail)] : []),
  );
}

function drawPartition(box, kernelsBefore, longest) {
  const { number, x, y, width, height } = box;
  const { kind, role } = state.graph.partitions[number];
  const [classes, timing] = [`partition ${kind}${role ? " collective" : ""}`, timings[state.position].get(number)];
  const [left, top] = [x - width / 2, y - height / 2 - TITLE_HEIGHT / 2];
  const group = box.label
    ? drawBox(box, classes)
    : svg(
        "g",
        { class: classes },
        svg("rect", { x: left, y: top, width, height: height + TITLE_HEIGHT / 2, rx: 8 }),
        svg("text", { x: left + 7, y: top + 13, class: "title" }, `${number} ${role ?? kind}${timing ? `, ${timing.time}` : ""}`),
      );
  if (kind === "kernel" && !box.label) group.style.setProperty("--hue", KERNEL_HUES[kernelsBefore % KERNEL_HUES.length]);
  group.style.setProperty("--heat", (timing?.microseconds ?? 0) / (longest?.microseconds || 1));
  return onActivate(fill(group, { "data-number": number, role: "button" }, []), () => select(number));
}

function drawEdge({ points }) {
  const middle = (a, b) => `${(a.x + b.x) / 2},${(a.y + b.y) / 2}`;
  const bends = points.slice(1, -1).map((point, k) => `Q${point.x},${point.y} ${middle(point, points[k + 2])}`);
  return svg("path", { class: "edge", d: `M${points[0].x},${points[0].y} ${bends.join(" ")} L${points.at(-1).x},${points.at(-1).y}` });
}

function draw() {
  const showsOps = byId("show-ops").checked;
  const layout = showsOps ? layOutOps() : layOutPartitions();
  if (layout.nodeCount()) dagre.layout(layout);
  const items = layout.nodes().map((id) => layout.node(id));
  const partitions = items.filter((item) => "number" in item);
  const times = partitions.flatMap(({ number }) => timings[state.position].get(number) ?? []);
  const [longest] = times.toSorted((a, b) => b.microseconds - a.microseconds);
  const groups = new Map();
  let kernels = 0;
  for (const item of partitions) {
    groups.set(item.number, drawPartition(item, state.graph.partitions[item.number].kind === "kernel" ? kernels++ : 0, longest));
  }
  const [picture, edges] = [byId("picture"), layout.edges().map((edge) => drawEdge(layout.edge(edge)))];
  picture.replaceChildren(...(showsOps ? [...groups.values(), ...edges] : [...edges, ...groups.values()]));
  for (const item of items.filter((item) => !("number" in item))) {
    if ("fold" in item) picture.append(onActivate(fill(drawBox(item, "fold"), { role: "button" }, []), () => step(item.fold, item.next)));
    else (groups.get(item.owner) ?? picture).append(drawBox(item, `node ${item.classes}`));
  }
  if (!items.length) picture.append(svg("text", {}, `This graph has no ${showsOps ? "ops" : "kernel and no call"}.`));
  byId("plan").classList.toggle("with-ops", showsOps);
  byId("heat-legend").textContent = longest ? `darkest: ${longest.time}${report.isMeasured ? "" : ", estimated"}` : "";
}

/** Puts the middle of a box in the middle of the canvas, at the scale that fits it, within limits. */
function frame({ x, y, width, height }, least, most) {
  const room = byId("canvas").getBoundingClientRect();
  const scale = Math.max(least, Math.min(most, room.width / (width + 16), room.height / (height + 16)));
  const moved = d3.zoomIdentity.translate(room.width / 2, room.height / 2).scale(scale);
  canvas.call(zoom.transform, moved.translate(-x - width / 2, -y - height / 2));
}

// A partition's label is large, so that it can still be read when a whole layer is in view.
const naturalScale = () => (byId("show-ops").checked ? 1.1 : 0.8);
const fit = () => frame(byId("picture").getBBox(), 0.02, naturalScale());
const drawn = (number) => byId("picture").querySelector(`[data-number="${number}"]`);

function select(number) {
  for (const group of byId("picture").querySelectorAll(".partition")) group.classList.toggle("selected", group === drawn(number));
  showPartition(state.position, number);
}

function step(fold, range) {
  state.shown[fold] = range;
  draw();
  fit();
}

function loadGraph(position) {
  Object.assign(state, { position, graph: report.graphs[position] });
  state.shown = state.graph.folds.map(() => 0);
  byId("graph").value = position;
  byId("show-ops").checked = state.graph.partitions.flatMap((partition) => partition.nodes).length <= MOST_OPS_AT_FIRST;
  showView("plan");
}

function showGraph(position) {
  loadGraph(position);
  draw();
  fit();
}

/** Opens the graph at a partition, with the folds stepped so that it is in view. */
function reveal(position, number) {
  if (position === state.position) showView("plan");
  else loadGraph(position);
  state.graph.folds.forEach((ranges, fold) => {
    const range = ranges.findIndex(([start, stop]) => start <= number && number < stop);
    if (range >= 0) state.shown[fold] = range;
  });
  if (state.graph.partitions[number].kind === "meta") byId("show-ops").checked = true;
  draw();
  select(number);
  frame(drawn(number).getBBox(), 0.7, naturalScale());
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const distance = 80 / d3.zoomTransform(canvas.node()).k;
  if (event.key in PAN_KEYS) canvas.call(zoom.translateBy, ...PAN_KEYS[event.key].map((sign) => sign * distance));
  else if ("+=-".includes(event.key)) canvas.call(zoom.scaleBy, event.key === "-" ? 0.8 : 1.25);
  else if (event.key === "0") fit();
  else return;
  event.preventDefault();
}

function prepareGraphs() {
  const partitions = report.graphs.flatMap((graph) => graph.partitions);
  const addKey = (classes, label) => document.querySelector("#legend .aten").after(html("li", { class: classes }, label));
  if (partitions.some((partition) => partition.role)) addKey("collective", "collective, wait");
  if (partitions.some((partition) => partition.subgraphs.length)) addKey("call", "call of a subgraph");
  byId("graph").append(...report.graphs.map((graph, position) => html("option", { value: position }, graphTitle(graph))));
  byId("graph").addEventListener("change", (event) => showGraph(Number(event.target.value)));
  byId("colour").addEventListener("change", (event) => byId("plan").classList.toggle("by-time", event.target.value === "time"));
  byId("show-ops").addEventListener("change", () => {
    const selected = byId("picture").querySelector(".selected:not(.meta)")?.dataset.number;
    if (selected) return reveal(state.position, Number(selected));
    draw();
    fit();
  });
  byId("zoom-in").addEventListener("click", () => canvas.call(zoom.scaleBy, 1.25));
  byId("zoom-out").addEventListener("click", () => canvas.call(zoom.scaleBy, 0.8));
  byId("fit").addEventListener("click", fit);
  // The zoom stops a press from moving the focus, which the keys need.
  canvas.call(zoom).on("keydown", onKey).on("pointerdown", () => canvas.node().focus());
}
