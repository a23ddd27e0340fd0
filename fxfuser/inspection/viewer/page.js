"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const canvas = document.getElementById("canvas");
const details = document.getElementById("details");
const KERNEL_HUES = [32, 50, 14, 85];
const CHARACTER_WIDTH = 7.3;
const TITLE_HEIGHT = 16;

// `shown[k]` is the range of fold k that is in view.
const state = { graph: null, shown: [], zoom: 1 };

// Text from the user's program enters the page only here, as text nodes.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function onActivate(element, action) {
  fill(element, { tabindex: 0, role: "button" }, []);
  element.addEventListener("click", action);
  element.addEventListener("keydown", (event) => event.key === "Enter" && action());
  return element;
}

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

function layOut() {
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
  dagre.layout(layout);
  return layout;
}

function drawBox(box, classes) {
  const corner = { x: box.x - box.width / 2, y: box.y - box.height / 2 };
  return svg(
    "g",
    { class: classes },
    svg("title", {}, box.op ?? box.label),
    svg("rect", { ...corner, width: box.width, height: box.height, rx: 5 }),
    svg("text", { x: box.x, y: box.y + (box.detail ? -2 : 4) }, box.label),
    svg("text", { x: box.x, y: box.y + 11, class: "detail" }, box.detail),
  );
}

function drawPartition({ number, x, y, width, height }, kernelsBefore) {
  const { kind, role } = state.graph.partitions[number];
  const [left, top] = [x - width / 2, y - height / 2 - TITLE_HEIGHT / 2];
  const group = svg(
    "g",
    { class: `partition ${kind}${role ? " collective" : ""}`, "data-number": number },
    svg("rect", { x: left, y: top, width, height: height + TITLE_HEIGHT / 2, rx: 8 }),
    svg("text", { x: left + 7, y: top + 13, class: "title" }, `${number} ${role ?? kind}`),
  );
  if (kind === "kernel") group.style.setProperty("--hue", KERNEL_HUES[kernelsBefore % KERNEL_HUES.length]);
  return onActivate(group, () => select(number));
}

function drawEdge({ points }) {
  const middle = (a, b) => `${(a.x + b.x) / 2},${(a.y + b.y) / 2}`;
  const bends = points.slice(1, -1).map((point, k) => `Q${point.x},${point.y} ${middle(point, points[k + 2])}`);
  return svg("path", { class: "edge", d: `M${points[0].x},${points[0].y} ${bends.join(" ")} L${points.at(-1).x},${points.at(-1).y}` });
}

function draw() {
  if (!state.graph.partitions.length) return canvas.replaceChildren(html("p", {}, "This graph has no ops."));
  const layout = layOut();
  const items = layout.nodes().map((id) => layout.node(id));
  const groups = new Map();
  let kernels = 0;
  for (const item of items.filter((item) => "number" in item)) {
    groups.set(item.number, drawPartition(item, state.graph.partitions[item.number].kind === "kernel" ? kernels++ : 0));
  }
  const arrow = { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto" };
  const { width, height } = layout.graph();
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}` },
    svg("marker", arrow, svg("path", { d: "M0,0 L8,4 L0,8 z" })),
    ...groups.values(),
    ...layout.edges().map((edge) => drawEdge(layout.edge(edge))),
  );
  for (const item of items.filter((item) => "label" in item)) {
    if ("fold" in item) picture.append(onActivate(drawBox(item, "fold"), () => step(item.fold, item.next)));
    else (groups.get(item.owner) ?? picture).append(drawBox(item, `node ${item.classes}`));
  }
  canvas.replaceChildren(picture);
  zoom(1);
}

function step(fold, range) {
  state.shown[fold] = range;
  draw();
  const first = state.graph.folds[fold][range][0];
  canvas.querySelector(`[data-number="${first}"]`).scrollIntoView({ block: "center", inline: "center" });
}

function zoom(factor) {
  const picture = canvas.querySelector("svg");
  if (!picture) return;
  state.zoom = Math.min(3, Math.max(0.1, state.zoom * factor));
  const { width, height } = picture.viewBox.baseVal;
  fill(picture, { width: width * state.zoom, height: height * state.zoom }, []);
}

const title = (graph) => `${graph.label} (${graph.role})`;

function section(title, ...content) {
  return content.length ? [html("h3", {}, title), ...content] : [];
}

function table(heading, rows) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, row("th", heading), ...rows.map((cells) => row("td", cells)));
}

function select(number) {
  for (const group of canvas.querySelectorAll(".partition")) {
    group.classList.toggle("selected", group.dataset.number === String(number));
  }
  const { kind, role, name, nodes, reasons, candidates, lines, traffic, source, subgraphs } = state.graph.partitions[number];
  const userLines = lines.map(([file, line, code]) =>
    html("div", {}, html("code", { class: "place", title: file }, `${file.split(/[\\/]/).at(-1)}:${line}  `), html("code", {}, code)),
  );
  const links = subgraphs.map((place) => {
    const button = html("button", { class: "subgraph" }, title(report.graphs[place]));
    button.addEventListener("click", () => show(place));
    return html("div", {}, button);
  });
  details.replaceChildren(
    html("h2", {}, `Partition ${number}: ${name ?? (kind === "meta" ? kind : nodes[0].op)}`),
    ...section("Subgraphs", ...links),
    ...section(role ? "Communication" : "Why it is not fused", ...reasons.map((reason) => html("div", {}, reason))),
    ...section("Candidates", ...candidates.map((line) => html("div", {}, line))),
    ...section("Your source lines", ...userLines),
    ...(source ? section("Traffic", table(["parameter", "node", "tensor", "read", "written"], traffic)) : []),
    ...(source ? section("Kernel source", html("pre", { id: "source" }, source)) : []),
    ...section("Ops", table(["node", "op", "tensor"], nodes.map((node) => [node.name, node.op, `${node.type} ${node.placements}`.trim()]))),
  );
  details.scrollTop = 0;
}

function show(number) {
  state.graph = report.graphs[number];
  picker.value = number;
  details.replaceChildren(html("h2", {}, "Click a partition"), html("pre", { class: "summary" }, report.summary));
  if (!state.graph) return;
  state.shown = state.graph.folds.map(() => 0);
  state.zoom = 1;
  draw();
  const picture = canvas.querySelector("svg");
  if (picture) zoom(Math.max(0.8, Math.min(1, (canvas.clientWidth - 20) / picture.viewBox.baseVal.width)));
  canvas.querySelector(".partition")?.scrollIntoView({ block: "center", inline: "center" });
}

const picker = document.getElementById("graph");
picker.append(...report.graphs.map((graph, number) => html("option", { value: number }, title(graph))));
if (report.graphs.some((graph) => graph.partitions.some((partition) => partition.role))) {
  document.querySelector("#legend .aten").after(html("li", { class: "collective" }, "collective, wait"));
}
if (report.graphs.some((graph) => graph.partitions.some((partition) => partition.subgraphs.length))) {
  document.querySelector("#legend .aten").after(html("li", { class: "call" }, "call of a subgraph"));
}
picker.addEventListener("change", () => show(Number(picker.value)));
document.getElementById("zoom-in").addEventListener("click", () => zoom(1.25));
document.getElementById("zoom-out").addEventListener("click", () => zoom(0.8));
show(0);
