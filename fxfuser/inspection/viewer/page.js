// Starts the page, and switches between its views.

const tabs = [...document.querySelectorAll("[role=tab]")];

function showView(view) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab.dataset.view === view);
    byId(tab.dataset.view).hidden = tab.dataset.view !== view;
  }
  if (view === "memory") drawChart();
  if (view === "plan") canvas.node().focus();
}

for (const tab of tabs) {
  // A graph is laid out only when it is asked for, so that a large model's page opens at once.
  const isUndrawn = () => tab.dataset.view === "plan" && !state.graph;
  tab.addEventListener("click", () => (isUndrawn() ? showGraph(0) : showView(tab.dataset.view)));
  tab.disabled = tab.dataset.view === "plan" && !report.graphs.length;
}
addEventListener("resize", () => byId("memory").hidden || drawChart());
byId("headline").append(...paragraphs(report.headline));
prepareGraphs();
drawCosts();
drawTensors();
showSummary();
showView("costs");
