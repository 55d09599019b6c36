// Steps through a schedule, a directive at a time.

function figuresView(step) {
  const before = data.steps[step.before]?.figures ?? {};
  return html(
    "dl",
    { class: "figures" },
    Object.entries(step.figures).map(([label, value]) =>
      html(
        "div",
        {},
        html("dt", {}, label),
        html("dd", {}, value, label in before && before[label] !== value && html("del", {}, before[label])),
      ),
    ),
  );
}

// The kernel that the step changed the most, or else the one with the most to do.
function mainKernel({ kernels, code }) {
  const changes = new Map();
  for (const [, kernel, mark] of code) if (mark === "+") changes.set(kernel, (changes.get(kernel) ?? 0) + 1);
  const weight = (kernel) => (changes.size ? (changes.get(kernel.name) ?? 0) : kernel.floor);
  return kernels.reduce((best, kernel) => (weight(kernel) > weight(best) ? kernel : best));
}

function stepsView() {
  const [list, picker, main] = [html("div", { class: "directives" }), html("div"), html("main")];
  let [schedule, position, kernelName, buttons] = [null, 0, null, []];

  const light = (directives) =>
    buttons.forEach((button, n) => button.classList.toggle("lit", directives.includes(n - 1)));

  function open(number, kernel = null) {
    schedule = data.schedules[number];
    const choose = (picked) => {
      open(picked);
      picker.querySelector("select").focus();
    };
    show(
      picker,
      data.schedules.length > 1 &&
        menu(
          "Schedule",
          data.schedules.map(({ name }) => name),
          number,
          choose,
        ),
    );
    const texts = data.stepwise ? ["Schedule()", ...schedule.directives.map(([text]) => `.${text}`)] : [];
    buttons = texts.map((text, n) =>
      html(
        "button",
        {
          onclick: () => go(n),
          onpointerenter: () => lightLines(main, n - 1),
          onpointerleave: () => lightLines(main, null),
          onfocus: () => lightLines(main, n - 1),
          onblur: () => lightLines(main, null),
        },
        text,
      ),
    );
    show(list, buttons);
    go(schedule.steps.length - 1, kernel);
  }

  function go(next, kernel = null) {
    [position, kernelName] = [next, kernel];
    buttons.forEach((button, n) => {
      filled(button, { "aria-current": n === position, tabindex: n === position ? 0 : -1 }, []);
      button.classList.toggle("later", n > position);
      button.classList.toggle("refused", "refusal" in data.steps[schedule.steps[n]]);
    });
    draw();
  }

  function draw() {
    const step = data.steps[schedule.steps[position]];
    if (step.refusal) {
      const title =
        position < schedule.steps.length - 1 ? "This much is not yet a legal schedule" : "This schedule is refused";
      return show(main, html("h2", {}, title), html("p", { class: "refusal", role: "alert" }, step.refusal));
    }
    const kernel = step.kernels.find(({ name }) => name === kernelName) ?? mainKernel(step);
    const names = new Set(step.kernels.map(({ name }) => name));
    // The lines of a kernel that has gone are shown with whichever is left.
    const own = (lines) => lines.filter(([, name]) => name === kernel.name || !names.has(name));
    const choose = (number) => {
      go(position, step.kernels[number].name);
      main.querySelector("select").focus();
    };
    if (!data.stepwise) {
      const aimed = schedule.directives.filter(([, func]) => kernel.funcs.includes(func));
      show(
        list,
        aimed.map(([text]) => html("p", {}, html("code", {}, `.${text}`))),
      );
    }
    const unchanged = step.before !== null && !step.code.some(([, , mark]) => mark);
    show(
      main,
      figuresView(step),
      step.warnings.map((warning) => html("p", { class: "warning" }, `Warning: ${warning}`)),
      step.kernels.length > 1 &&
        html(
          "div",
          { class: "controls" },
          menu(
            "Kernel",
            step.kernels.map(({ name }) => name),
            step.kernels.indexOf(kernel),
            choose,
          ),
          html("span", { class: "faint" }, kernel.launch),
        ),
      kernel.picture !== null && [
        html("h2", {}, "One block"),
        blockView(data.pictures[kernel.picture], main.clientWidth - 4),
      ],
      html("h2", {}, "Loops"),
      listing("Loops", own(step.loops), false, light),
      html("h2", {}, data.language),
      unchanged && html("p", { class: "faint" }, "This step leaves the code as it was."),
      listing(data.language, own(step.code), true, light),
      data.helpers[step.helpers] &&
        html(
          "details",
          {},
          html("summary", {}, "Its helpers"),
          listing(
            "Helpers",
            data.helpers[step.helpers].split("\n").map((text) => [text, null, "", []]),
            true,
          ),
        ),
    );
  }

  list.addEventListener(
    "keydown",
    onArrows((down, across) => {
      go(clamp(position + down + across, 0, schedule.steps.length - 1));
      buttons[position].focus();
    }),
  );
  const hint = data.stepwise
    ? "Pick a directive, or use the arrow keys. Point at one to light its lines, or at a line to light its directives."
    : "A long schedule is shown whole. These are the directives of the kernel at hand.";
  const aside = html("aside", {}, picker, list, html("p", { class: "faint" }, hint));
  return {
    element: html("section", { class: "stepper" }, aside, main),
    open,
    draw: () => (schedule ? draw() : open(0)),
  };
}
