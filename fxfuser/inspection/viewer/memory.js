// The view of memory: a chart over the step, and the tensors that are alive at its peak.

const MARGIN = { top: 26, right: 16, bottom: 22, left: 72 };

function describeSample(position) {
  const [, during, phase, size] = report.memory.samples[position];
  const where = `${during ? ` at ${during}` : ""}${phase ? `, in the ${phase} graph` : ""}`;
  byId("reading").replaceChildren(position === report.memory.peak ? "Peak: " : "", html("b", {}, size), where);
}

/** The runs of samples that lie in graphs of one phase, as `[phase, start, stop]`. */
function phaseRuns(samples) {
  const runs = [];
  samples.forEach(([, , phase], position) => {
    if (phase && phase !== runs.at(-1)?.[0]) runs.push([phase, position, position + 1]);
    else if (phase) runs.at(-1)[2] = position + 1;
  });
  return runs;
}

function drawChart() {
  if (!report.memory) return;
  const [{ samples, peak }, chart] = [report.memory, byId("chart")];
  const { width, height } = chart.getBoundingClientRect();
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, samples[peak][0])) / 10));
  const levels = [...samples, samples.at(-1)].map(([bytes]) => bytes / 1024 ** power);
  const x = d3.scaleLinear([0, samples.length], [MARGIN.left, width - MARGIN.right]);
  const y = d3.scaleLinear([0, levels[peak] || 1], [height - MARGIN.bottom, MARGIN.top]);
  const area = d3.area().x((_, position) => x(position)).y0(y(0)).y1((level) => y(level)).curve(d3.curveStepAfter);
  const axis = svg("g", { class: "axis", transform: `translate(${MARGIN.left})` });
  const unit = ["B", "KiB", "MiB", "GiB"][power];
  d3.select(axis).call(d3.axisLeft(y).ticks(5).tickFormat((level) => `${level} ${unit}`).tickSize(MARGIN.left + MARGIN.right - width));
  const phases = phaseRuns(samples).flatMap(([phase, start, stop]) => [
    svg("rect", { class: `phase ${phase}`, x: x(start), y: y(0) + 2, width: x(stop) - x(start), height: MARGIN.bottom - 4 }),
    svg("text", { x: x((start + stop) / 2), y: y(0) + 15 }, x(stop) - x(start) > 72 ? phase : ""),
  ]);
  const middle = x(peak + 0.5);
  const cursor = svg("line", { class: "cursor", x1: middle, x2: middle, y1: MARGIN.top, y2: y(0) });
  const label = svg("text", { id: "peak", x: Math.min(width - 64, middle), y: MARGIN.top - 9 }, `peak ${samples[peak][3]}`);
  const dot = svg("circle", { cx: middle, cy: y(levels[peak]), r: 4 });
  chart.replaceChildren(axis, svg("path", { class: "level", d: area(levels) }), ...phases, cursor, dot, label);
  const pointAt = (position) => {
    fill(cursor, { x1: x(position + 0.5), x2: x(position + 0.5) }, []);
    describeSample(position);
  };
  chart.onpointermove = (event) => pointAt(Math.max(0, Math.min(samples.length - 1, Math.floor(x.invert(d3.pointer(event)[0])))));
  chart.onpointerleave = () => pointAt(peak);
  pointAt(peak);
}

function drawTensors() {
  if (!report.memory) return byId("reading").append("Memory is followed only while a step runs under fxfuser.profile.");
  const peak = report.memory.samples[report.memory.peak][0];
  const columns = [
    { title: "at the peak", width: 6.6, key: (row) => row.bytes, cell: (row) => row.size },
    { title: "share", width: 5, key: (row) => row.bytes, cell: (row) => shareBar(row.bytes / peak) },
    { title: "count", width: 4, key: (row) => row.count, cell: (row) => String(row.count) },
    { title: "made", width: 7.6, isText: true, key: (row) => row.phase, cell: (row) => row.phase || "eager" },
    { title: "tensor and your line", isText: true, key: (row) => row.name, cell: (row) => identity(row.name, row.type, row.lines) },
  ];
  sortableTable(byId("tensor-table"), columns, report.memory.tensors, showFirstPlace);
}
