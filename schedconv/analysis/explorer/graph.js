// The kernels in their order, each with its Funcs and its cost. An arc leads to each from those that it reads.

function graphView(openKernel) {
  const body = html("div");
  let number = 0;

  function draw() {
    const step = lastStep(data.schedules[number]);
    if (step.refusal) return show(body, html("p", { class: "refusal" }, step.refusal));
    const arcs = svg("svg", { width: "100%", height: 1, "aria-hidden": true });
    const light = (lit) =>
      arcs.childNodes.forEach((arc) => arc.classList.toggle("lit", arc.dataset.ends.split(" ").includes(String(lit))));
    const longest = Math.max(...step.kernels.map(({ floor, time }) => Math.max(floor, time ?? 0))) || 1;

    const rows = step.kernels.map((kernel, n) => {
      const { floor, time } = kernel;
      const whole = Math.max(floor, time ?? 0);
      const events = {
        onclick: () => openKernel(number, kernel.name),
        onpointerenter: () => light(n),
        onfocus: () => light(n),
      };
      const after = kernel.after.map((earlier) => step.kernels[earlier].name).join(", ");
      return html(
        "button",
        { class: "kernel", ...events },
        html(
          "span",
          {},
          html("b", {}, kernel.name),
          ` ${kernel.shape.join(" × ")} `,
          kernel.funcs.filter((func) => func !== kernel.name).map((func) => html("code", {}, func)),
        ),
        html(
          "span",
          {},
          `${time ? `${amount(time)} µs, of a ` : ""}floor ${time ? "of " : ""}${amount(floor)} µs`,
          html(
            "div",
            { class: "bar", style: `width: ${(100 * whole) / longest}%` },
            html("div", { style: `width: ${(100 * floor) / (whole || 1)}%` }),
          ),
        ),
        html("small", {}, after && `reads ${after}; `, kernel.launch),
        html("small", {}, kernel.cost),
      );
    });
    const list = html("div", {}, rows);
    show(body, html("div", { class: "graph" }, arcs, list));

    const right = arcs.getBoundingClientRect().width;
    const middle = (n) => rows[n].offsetTop - list.offsetTop + rows[n].offsetHeight / 2;
    show(
      arcs,
      step.kernels.map(({ after }, n) =>
        after.map((earlier) => {
          const bend = right * (1 - Math.min(1.3, 0.4 + 0.3 * Math.log2(n - earlier)));
          const [from, to] = [middle(earlier) + 6, middle(n) - 6];
          return svg("path", {
            d: `M${right} ${from}C${bend} ${from} ${bend} ${to} ${right} ${to}`,
            "data-ends": `${earlier} ${n}`,
          });
        }),
      ),
    );
  }

  const choose = (picked) => {
    number = picked;
    draw();
  };
  const controls = html(
    "div",
    { class: "controls" },
    data.schedules.length > 1 &&
      menu(
        "Schedule",
        data.schedules.map(({ name }) => name),
        number,
        choose,
      ),
    html(
      "span",
      { class: "faint" },
      "A box is a kernel, with any other Funcs that share it. Pick one to read its code.",
    ),
  );
  return { element: html("section", {}, controls, body), draw };
}
