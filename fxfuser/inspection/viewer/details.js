// The panel that describes the selected partition.

const details = byId("details");
const MOST_CALLERS = 3;

/** For each graph, by a partition's number: its row among the costs, and its own time as a number and as text. */
const timings = report.graphs.map(() => new Map());
for (const cost of report.costs) {
  for (const [graph, number, microseconds, time] of cost.places) timings[graph].set(number, { cost, microseconds, time });
}

const section = (title, ...content) => (content.length ? [html("h3", {}, title), ...content] : []);
const paragraphs = (lines) => lines.map((line) => html("div", {}, line));

function table(heading, rows) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, row("th", heading), ...rows.map((cells) => row("td", cells)));
}

function highlighted(tokens) {
  return [tokens].flat().map((token) => (token.type ? html("span", { class: `token-${token.type}` }, ...highlighted(token.content)) : token));
}

function timeSections(cost, time = cost.time) {
  const reached = [[cost.bandwidth, "bandwidth"], [cost.matmulRate, "matmul rate"]].filter(([share]) => share !== null);
  const repeats = cost.places.length > 1 ? ` here, and ${cost.time} in all ${cost.places.length} such partitions` : "";
  const lines = [`${time}${repeats}: ${percent(cost.share, 1)} of the device time`, ...reached.map(([share, limit]) => `${percent(share)} of the ${limit}`)];
  return [
    ...section(report.isMeasured ? "Time" : "Estimated time", ...paragraphs(lines)),
    ...section("On the device", ...cost.deviceKernels.map(([time, name]) => html("div", { class: "clipped", title: name }, `${time} `, html("code", {}, name)))),
  ];
}

function showDetails(...content) {
  details.replaceChildren(...content);
  details.scrollTop = 0;
}

function showSummary() {
  showDetails(html("h2", {}, "Click a row or a partition"), html("pre", { class: "summary" }, report.summary));
}

/** Describes a row that has no partition: an op outside the graphs, or memory from before the step. */
function showRow(row) {
  const times = "time" in row ? timeSections(row) : [];
  showDetails(html("h2", {}, row.name), html("div", {}, row.kind ?? row.phase), ...times, ...section("Your source lines", ...paragraphs(row.lines.map(userLine))));
}

function showPartition(graph, number) {
  const { kind, role, name, nodes, reasons, candidates, lines, callers, traffic, source, subgraphs } = report.graphs[graph].partitions[number];
  const timing = timings[graph].get(number);
  const links = subgraphs.map((place) => button(graphTitle(report.graphs[place]), () => showGraph(place), { class: "subgraph" }));
  const ops = nodes.map((node) => [node.name, node.op, `${node.type} ${node.placements}`.trim()]);
  showDetails(
    html("h2", {}, `Partition ${number}: ${name ?? (kind === "meta" ? kind : nodes[0].op)}`),
    button(`Show in ${graphTitle(report.graphs[graph])}`, () => reveal(graph, number), { id: "reveal" }),
    ...(timing ? timeSections(timing.cost, timing.time) : []),
    ...section("Subgraphs", ...paragraphs(links)),
    ...section("Your source lines", ...paragraphs(lines.map(userLine))),
    ...section("The first line is called from", ...callers.slice(0, MOST_CALLERS).map((line) => html("div", { class: "clipped" }, userLine(line)))),
    ...section(role ? "Communication" : "Why it is not fused", ...paragraphs(reasons)),
    ...section("Candidates", ...paragraphs(candidates)),
    ...(source ? section("Kernel source", html("pre", { id: "source" }, ...highlighted(Prism.tokenize(source, Prism.languages.python)))) : []),
    ...(source ? section("Traffic", table(["parameter", "node", "tensor", "read", "written"], traffic)) : []),
    ...section("Ops", table(["node", "op", "tensor"], ops)),
  );
}

const showFirstPlace = (row) => (row.places.length ? showPartition(...row.places[0]) : showRow(row));
