// Builds elements. Text goes in as text, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function show(parent, ...children) {
  parent.replaceChildren();
  filled(parent, {}, children);
}

// A labelled menu. `pick` is given the number of the choice.
function menu(label, names, chosen, pick) {
  const options = names.map((name) => html("option", {}, name || " "));
  const select = html("select", { "aria-label": label, onchange: () => pick(select.selectedIndex) }, options);
  select.selectedIndex = chosen;
  return html("label", {}, `${label} `, select);
}

// A handler that gives `move` the rows and the columns of an arrow key.
function onArrows(move) {
  const steps = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
  return (event) => {
    if (event.key in steps && move(...steps[event.key]) !== false) event.preventDefault();
  };
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const amount = (value) =>
  value.toLocaleString("en", value < 1000 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
const lastStep = (schedule) => data.steps[schedule.steps.at(-1)];
