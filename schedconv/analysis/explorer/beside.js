// Two schedules side by side, and all of them on the roofline.

const SIDES = ["first", "second"];

function rooflineView(pair) {
  const paths = pair.map((number) =>
    data.schedules[number].steps.map((step) => data.steps[step].point).filter(Boolean),
  );
  const ends = data.schedules.map((schedule) => lastStep(schedule).point);
  const points = [...paths.flat(), ...ends.filter(Boolean)];
  if (!points.length) return html("p", { class: "faint" }, "It does no arithmetic, so it has no place on a roofline.");

  const { slope } = data.card;
  const peaks = [...new Set(points.map(({ peak }) => peak))];
  const axis = (values, from, to) => {
    const [low, high] = [Math.min(...values) / 2, Math.max(...values) * 2].map(Math.log10);
    const powers = Array.from({ length: Math.ceil(high) - Math.floor(low) }, (_, n) => 10 ** (Math.floor(low) + n));
    const ticks = powers.flatMap((power) => (high - low > 3 ? [power] : [power, 2 * power, 5 * power]));
    const at = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
    return {
      at,
      low: 10 ** low,
      high: 10 ** high,
      ticks: ticks.filter((tick) => tick > 10 ** low && tick < 10 ** high),
    };
  };
  const x = axis([...points.map(({ intensity }) => intensity), ...peaks.map((peak) => peak / slope)], 60, 550);
  const y = axis([...points.map(({ rate }) => rate), ...peaks, 2 * x.low * slope], 290, 10);
  const place = ({ intensity, rate }) => [x.at(intensity), y.at(rate)];
  const line = (points, attributes) => svg("polyline", { points: points.map(place).join(" "), ...attributes });
  const roof = (peak) =>
    [x.low, peak / slope, x.high].map((intensity) => ({ intensity, rate: Math.min(intensity * slope, peak) }));

  const marks = ends.map((point, number) => {
    if (!point) return null;
    const [side, [cx, cy], { name }] = [pair.indexOf(number), place(point), data.schedules[number]];
    return svg(
      "g",
      { class: SIDES[side] ?? "faint" },
      side >= 0 && line(paths[side], { "stroke-dasharray": "2 3" }),
      svg("circle", { cx, cy, r: side >= 0 ? 6 : 3 }, svg("title", {}, `${name}: ${amount(point.rate)} TFLOP/s`)),
      side >= 0 && svg("text", side ? { x: cx + 9, y: cy + 18 } : { x: cx - 9, y: cy - 9, "text-anchor": "end" }, name),
    );
  });
  const rates = data.timed ? "TFLOP/s, measured" : "TFLOP/s at most, with no caches";
  return svg(
    "svg",
    { class: `roofline${data.timed ? " timed" : ""}`, viewBox: "0 0 560 335", role: "img", "aria-label": "Roofline" },
    x.ticks.map((tick) => [
      svg("line", { class: "grid", x1: x.at(tick), x2: x.at(tick), y1: 10, y2: 290 }),
      svg("text", { x: x.at(tick), y: 306, "text-anchor": "middle" }, amount(tick)),
    ]),
    y.ticks.map((tick) => [
      svg("line", { class: "grid", x1: 60, x2: 550, y1: y.at(tick), y2: y.at(tick) }),
      svg("text", { x: 55, y: y.at(tick) + 4, "text-anchor": "end" }, amount(tick)),
    ]),
    svg("text", { x: 305, y: 328, "text-anchor": "middle" }, "FLOP per byte of global memory"),
    svg("text", { transform: "translate(14 150) rotate(-90)", "text-anchor": "middle" }, rates),
    peaks.map((peak) => line(roof(peak), { "stroke-width": 2 })),
    marks,
  );
}

function besideView() {
  const pair = [0, 1];
  const body = html("div");

  function draw() {
    const schedules = pair.map((number) => data.schedules[number]);
    const steps = schedules.map(lastStep);
    const labels = [...new Set(steps.flatMap((step) => Object.keys(step.figures ?? {})))];
    const table = html(
      "table",
      {},
      html(
        "thead",
        {},
        html(
          "tr",
          {},
          html("td"),
          schedules.map(({ name }, side) => html("th", { class: SIDES[side] }, name)),
        ),
      ),
      html(
        "tbody",
        {},
        labels.map((label) =>
          html(
            "tr",
            {},
            html("th", { scope: "row" }, label),
            steps.map((step) => html("td", {}, step.figures?.[label] ?? "–")),
          ),
        ),
      ),
    );
    const differing = data.differing[pair.join(" ")] ??
      data.differing[`${pair[1]} ${pair[0]}`]?.slice().reverse() ?? [[], []];

    const columns = steps.map((step, side) => {
      const [own, { name, directives }] = [new Set(differing[side]), schedules[side]];
      const lines = (step.code ?? [])
        .filter(([, , mark]) => mark !== "-")
        .map(([text], n) => [text, null, own.has(n) ? "+" : "", []]);
      return html(
        "div",
        {},
        html("h2", { class: SIDES[side] }, name),
        html("p", {}, html("code", {}, ["Schedule()", ...directives.map(([text]) => text)].join("."))),
        step.warnings?.map((warning) => html("p", { class: "warning" }, `Warning: ${warning}`)),
        step.refusal ? html("p", { class: "refusal" }, step.refusal) : listing(name, lines, true),
      );
    });
    const about = "Dots lead through each schedule's steps. Caches can lift a measured point above the roof.";
    show(
      body,
      html("div", { class: "pair" }, table, html("div", {}, rooflineView(pair), html("p", { class: "faint" }, about))),
      html("div", { class: "pair" }, columns),
    );
  }

  const menus = ["First", "Second"].map((label, side) =>
    menu(
      label,
      data.schedules.map(({ name }) => name),
      pair[side],
      (number) => {
        pair[side] = number;
        draw();
      },
    ),
  );
  return { element: html("section", {}, html("div", { class: "controls" }, menus), body), draw };
}
