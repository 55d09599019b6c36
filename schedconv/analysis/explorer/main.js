// The heading, and the choice among the views.

const views = { [data.stepwise ? "Steps" : "Code"]: stepsView() };
const [stepsName] = Object.keys(views);
if (data.schedules.length > 1) views["Side by side"] = besideView();
if (data.schedules.some((schedule) => lastStep(schedule).kernels?.flatMap(({ funcs }) => funcs).length > 1)) {
  views.Kernels = graphView((schedule, kernel) => {
    turnTo(stepsName, () => views[stepsName].open(schedule, kernel));
    tabs[0].focus();
  });
}
const tabs = Object.keys(views).map((name) => html("button", { onclick: () => turnTo(name) }, name));
let shown;

function turnTo(name, draw = views[name].draw) {
  shown = name;
  Object.entries(views).forEach(([own, view], n) => {
    view.element.hidden = own !== name;
    tabs[n].setAttribute("aria-pressed", own === name);
  });
  draw();
}

const facts = [data.sizes, `${data.timed ? "timed on" : "for"} the ${data.card.name}`].filter(Boolean).join("; ");
document.body.append(
  html("header", {}, html("h1", {}, data.title), html("span", { class: "faint" }, facts), html("nav", {}, tabs)),
  ...Object.values(views).map(({ element }) => element),
);
turnTo(!data.stepwise && views.Kernels ? "Kernels" : stepsName);

// Canvases and arcs are drawn for one width and one set of colours.
let width = innerWidth;
addEventListener("resize", () => width !== (width = innerWidth) && turnTo(shown));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => turnTo(shown));
