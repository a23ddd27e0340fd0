// The report, and the functions that every view builds its elements with.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);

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
  element.setAttribute("tabindex", 0);
  element.addEventListener("click", action);
  element.addEventListener("keydown", (event) => event.key === "Enter" && action());
  return element;
}

function button(label, action, attributes = {}) {
  const element = html("button", attributes, label);
  element.addEventListener("click", action);
  return element;
}

const percent = (share, digits = 0) => (share === null ? "" : `${(100 * share).toFixed(digits)}%`);
const graphTitle = (graph) => `${graph.label} (${graph.role})`;
const linePlace = ([file, number]) => `${file.split(/[\\/]/).at(-1)}:${number}`;
const lineText = (line) => (line ? `${linePlace(line)} ${line[2]}` : "");
const userLine = (line) => html("code", { title: line[0] }, html("span", { class: "faint" }, `${linePlace(line)} `), line[2]);
const shareBar = (share) => html("div", { class: "bar", style: `--share: ${100 * share}%` }, percent(share, 1));

/** A cell with a row's name and tensor, and under them its first source line. */
function identity(name, tensor, lines) {
  const first = html("div", { title: name }, html("b", {}, name), html("span", { class: "faint" }, ` ${tensor}`));
  return [first, html("div", {}, ...lines.slice(0, 1).map(userLine))];
}

/**
 * Puts a table of `rows` in `parent`, and returns a function that keeps only the rows that pass a test.
 * A column has a `title`, a `key` to sort by, and a `cell`. Unless it `isText`, the largest comes first.
 */
function sortableTable(parent, columns, rows, onSelect) {
  const body = html("tbody", {});
  const elements = new Map(
    rows.map((row) => {
      const cells = columns.map((column) => html("td", { class: column.isText ? "" : "number" }, ...[column.cell(row)].flat()));
      const element = html("tr", {}, ...cells);
      const select = () => {
        for (const other of elements.values()) other.classList.toggle("selected", other === element);
        onSelect(row);
      };
      return [row, onActivate(element, select)];
    }),
  );
  const sortBy = (position) => {
    const [{ key, isText }, heading] = [columns[position], headings[position]];
    const before = heading.getAttribute("aria-sort");
    const ascends = before ? before === "descending" : Boolean(isText);
    const order = (a, b) => (isText ? key(a).localeCompare(key(b)) : (key(a) ?? -1) - (key(b) ?? -1));
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", ascends ? "ascending" : "descending");
    body.replaceChildren(...rows.toSorted((a, b) => (ascends ? order(a, b) : order(b, a))).map((row) => elements.get(row)));
  };
  const headings = columns.map(({ title, hint, width, isText }, position) => {
    const attributes = { class: isText ? "" : "number", style: width ? `width: ${width}rem` : "", title: hint ?? "" };
    return html("th", attributes, button(title, () => sortBy(position)));
  });
  parent.replaceChildren(html("table", { class: "sortable" }, html("thead", {}, html("tr", {}, ...headings)), body));
  sortBy(0);
  return (test) => rows.filter((row) => !(elements.get(row).hidden = !test(row))).length;
}
