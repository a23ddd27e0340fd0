// The view of time: the totals by kind, the advice, and the table of costs.

const KIND_HUES = { "our kernels": 32, "library matmuls": 215, "library attention": 170, convolutions: 110, collectives: 290, "outside any graph": 350 };
const kindStyle = (kind) => `--hue: ${KIND_HUES[kind] ?? 260}; --saturation: ${kind in KIND_HUES ? 70 : 12}%`;

function searchedText(cost) {
  const partitions = cost.places.map(([graph, number]) => report.graphs[graph].partitions[number]);
  const [nodes, lines] = [partitions.flatMap(({ nodes }) => nodes), [...cost.lines, ...partitions.flatMap(({ callers }) => callers)]];
  const words = [cost.name, cost.kind, cost.phase, cost.tensor, ...new Set(lines.map(lineText)), ...cost.deviceKernels.map(([, name]) => name)];
  return [...words, ...new Set(nodes.flatMap((node) => [node.name, node.op]))].join("\n").toLowerCase();
}

function drawCosts() {
  const parts = report.kinds.map(({ kind, share }) => html("span", { style: `${kindStyle(kind)}; flex: ${share}`, title: kind }));
  const keys = report.kinds.map(({ kind, time, share }) => html("li", { style: kindStyle(kind) }, `${kind} `, html("b", {}, time), ` ${percent(share)}`));
  byId("kinds").append(html("div", { class: "stack" }, ...parts), html("ul", {}, ...keys));
  byId("advice").append(...report.advice.map((piece) => html("li", {}, piece)));

  const rate = (title, name, hint) => ({ title, hint, width: 5.8, key: (cost) => cost[name], cell: (cost) => percent(cost[name]) });
  const rates = [
    rate("bandwidth", "bandwidth", "Its bytes a second, beside those of a large copy on this GPU"),
    rate("matmul", "matmulRate", "Its operations a second, beside those of a large matmul on this GPU"),
  ];
  const shareOf = (cost) => html("div", { style: kindStyle(cost.kind), title: cost.kind }, shareBar(cost.share));
  const columns = [
    { title: report.isMeasured ? "time" : "estimate", width: 5.6, key: (cost) => cost.microseconds, cell: (cost) => cost.time },
    { title: "share", width: 5, key: (cost) => cost.share, cell: shareOf },
    { title: "calls", width: 3.6, key: (cost) => cost.calls, cell: (cost) => String(cost.calls) },
    ...(report.isMeasured ? rates : []),
    { title: "phase", width: 5.4, isText: true, key: (cost) => cost.phase, cell: (cost) => cost.phase || "eager" },
    { title: "partition and your line", isText: true, key: (cost) => cost.name, cell: (cost) => identity(cost.name, cost.tensor, cost.lines) },
  ];
  const keep = sortableTable(byId("cost-table"), columns, report.costs, showFirstPlace);
  const texts = new Map(report.costs.map((cost) => [cost, searchedText(cost)]));
  const search = () => {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    const matches = (cost) => words.every((word) => texts.get(cost).includes(word));
    const share = report.costs.filter(matches).reduce((sum, cost) => sum + cost.share, 0);
    byId("matches").textContent = `${keep(matches)} of ${report.costs.length} rows, with ${percent(share)} of the time`;
  };
  byId("search").addEventListener("input", search);
  search();
}
