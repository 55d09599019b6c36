// The picture of one block: a map to pick it on, and the arrays as its threads touch them.

const KINDS = {
  "tile-shared": "tile, copied to shared memory",
  "tile-global": "tile, from global memory",
  "halo-shared": "halo, copied to shared memory",
  "halo-global": "halo, from global memory",
  ghost: "ghost: outside the array",
  spare: "loaded, not needed",
  conflict: "bank conflict",
};
const MARKS = { loads: "it loads", reads: "it reads", writes: "it writes" };
const MARGIN = 16; // elements past those needed, within which a copy's extra ones are shown
const [MAP_SIZE, PANEL_SIZE, LARGEST_CELL] = [150, 270, 14]; // in pixels

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const within = (box, at) => box.every(([low, high], side) => at[side] >= low && at[side] <= high);
const lengthsOf = (box) => box.map(([low, high]) => high - low + 1);
const wholeOf = ({ shape, plane }) => plane.map((axis) => [0, axis === null ? 0 : shape[axis] - 1]);
let pickedPlace = null; // as shares of the image, so that the next step shows the same spot

// A canvas whose units are the elements of `box`.
class Sheet {
  constructor(box, width, height, label) {
    const [rows, columns] = lengthsOf(box);
    Object.assign(this, { box, across: width / columns, down: height / rows });
    const size = { width: Math.ceil(width * devicePixelRatio), height: Math.ceil(height * devicePixelRatio) };
    this.canvas = html("canvas", {
      ...size,
      style: `width: ${width}px`,
      tabindex: 0,
      role: "application",
      "aria-label": label,
    });
    this.pen = this.canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
  }

  rectangle([[top, bottom], [left, right]], inset = 0) {
    const [x, y] = [(left - this.box[1][0]) * this.across, (top - this.box[0][0]) * this.down];
    return [
      x + inset,
      y + inset,
      (right - left + 1) * this.across - 2 * inset,
      (bottom - top + 1) * this.down - 2 * inset,
    ];
  }

  fill([row, column], style, share = 0.05) {
    this.pen.fillStyle = style;
    const size = Math.min(this.across, this.down);
    this.pen.fillRect(
      ...this.rectangle(
        [
          [row, row],
          [column, column],
        ],
        size > 3 ? size * share : 0,
      ),
    );
  }

  outline(box, style, inset = 0) {
    Object.assign(this.pen, { strokeStyle: style, lineWidth: 1.5 });
    this.pen.strokeRect(...this.rectangle(box, inset));
  }

  placeOf(event) {
    const { left, top, width, height } = this.canvas.getBoundingClientRect();
    const shares = [(event.clientY - top) / height, (event.clientX - left) / width];
    return this.box.map(([low, high], side) => clamp(low + Math.floor(shares[side] * (high - low + 1)), low, high));
  }
}

function kindOf(panel, needed, at, cell) {
  if (panel.kind === "output") return cell && (cell.thread % 64 < 32 ? "warp-even" : "warp-odd");
  if (panel.kind === "shared") return waysAt(panel, at) > 1 ? "conflict" : cell ? "tile-global" : "panel";
  if (!within(wholeOf(panel), at)) return "ghost";
  if (!cell || !within(needed, at)) return cell && "spare";
  const middle = needed.map(([low, high], side) => [low + panel.halo[side][0], high - panel.halo[side][1]]);
  return `${within(middle, at) ? "tile" : "halo"}-${cell.actions.has("copy") ? "shared" : "global"}`;
}

const waysAt = (panel, [row, column]) => panel.ways.charCodeAt(row * panel.shape[1] + column) - 48 || 0;

// One array of a block. `pick` is given the thread at the element that the user points at.
function panelView(panel, cells, outputs, room, pick) {
  const needed = panel.kind === "source" ? neededBy(panel, outputs) : null;
  const near =
    needed &&
    [...cells.values()].filter(({ at }) =>
      within(
        needed.map(([low, high]) => [low - MARGIN, high + MARGIN]),
        at,
      ),
    );
  const corners = needed && [0, 1].map((end) => needed.map((ends) => ends[end]));
  const box =
    { output: outputs, shared: wholeOf(panel) }[panel.kind] ?? boxOf([...corners, ...near.map(({ at }) => at)]);
  const [rows, columns] = lengthsOf(box);
  const size = Math.min(
    LARGEST_CELL,
    Math.min(columns > 3 * rows ? 3 * PANEL_SIZE : PANEL_SIZE, room) / columns,
    PANEL_SIZE / rows,
  );
  const sheet = new Sheet(
    box,
    Math.max(columns * size, 12),
    Math.max(rows * size, 12),
    `${panel.name}. Arrow keys pick a thread.`,
  );

  const kinds = new Set();
  const colours = {};
  let worst = 0;
  for (let row = box[0][0]; row <= box[0][1]; row++) {
    for (let column = box[1][0]; column <= box[1][1]; column++) {
      const kind = kindOf(panel, needed, [row, column], cells.get(`${row} ${column}`));
      if (kind) sheet.fill([row, column], (colours[kind] ??= colour(kind)));
      if (panel.kind === "source" || kind === "conflict") kinds.add(kind);
      if (panel.ways) worst = Math.max(worst, waysAt(panel, [row, column]));
    }
  }
  const background = sheet.pen.getImageData(0, 0, sheet.canvas.width, sheet.canvas.height);

  let cursor = box.map(([low, high]) => (low + high) >> 1);
  function point(at) {
    cursor = at;
    const cell = cells.get(at.join(" "));
    const ways = panel.ways && waysAt(panel, at) > 1 ? ` It is in a ${waysAt(panel, at)}-way bank conflict.` : "";
    pick(cell?.thread, `Row ${at[0]}, column ${at[1]} of ${panel.name}.${ways}`);
    sheet.outline(
      at.map((each) => [each, each]),
      colour("ink"),
    );
  }
  filled(
    sheet.canvas,
    {
      onpointermove: (event) => point(sheet.placeOf(event)),
      onpointerdown: (event) => point(sheet.placeOf(event)),
      onkeydown: onArrows((...steps) => point(cursor.map((at, side) => clamp(at + steps[side], ...box[side])))),
    },
    [],
  );

  const conflicts = worst > 1 ? `up to ${worst}-way bank conflicts` : "no bank conflicts";
  const about = { source: "in global memory", shared: `in shared memory, ${conflicts}`, output: "shaded by warp" }[
    panel.kind
  ];
  const caption = html("figcaption", {}, html("b", {}, panel.name), ` ${rows} × ${columns}, ${about}`);
  return { sheet, background, kinds, element: html("figure", { "data-kind": panel.kind }, sheet.canvas, caption) };
}

// The whole output, with the block marked on it. `pick` is given a place.
function mapView(picture, marked, pick) {
  const [output, source] = picture.panels;
  const box = wholeOf(output);
  const [rows, columns] = lengthsOf(box);
  const sizes = [columns, rows].map((length) => Math.max((MAP_SIZE * length) / Math.max(rows, columns), 24));
  const sheet = new Sheet(box, ...sizes, `All of ${output.name}. Arrow keys pick a block.`);
  const thumbnail = new Map(data.thumbnails).get(source?.name);
  sheet.canvas.style.background = thumbnail ? `url("${thumbnail}") 0 0 / 100% 100%` : "var(--panel)";
  const step = (...steps) =>
    pick(marked().map(([low, high], side) => clamp(steps[side] > 0 ? high + 1 : low + steps[side], ...box[side])));
  filled(sheet.canvas, { onpointerdown: (event) => pick(sheet.placeOf(event)), onkeydown: onArrows(step) }, []);

  function draw() {
    sheet.pen.clearRect(0, 0, ...sizes);
    sheet.outline(marked(), colour("loads"), -1.5);
  }
  const axes = output.axes.filter(Boolean).join(", ");
  const caption = html("figcaption", {}, `Pick a block on all ${rows} × ${columns}${axes && ` (${axes})`}`);
  return { draw, element: html("figure", { "data-kind": "map" }, sheet.canvas, caption) };
}

function blockView(picture, room) {
  if (typeof picture === "string") return html("p", { class: "faint" }, picture);
  const count = picture.grid[0] * picture.grid[1] * picture.grid[2];
  const projectors = picture.panels.map(projector);
  const whole = wholeOf(picture.panels[0]);
  let [block, thread, outputs, views] = [picture.block, picture.thread, whole, []];

  const number = (label, count, pick) => {
    const onchange = () => pick(clamp(Math.floor(input.valueAsNumber) || 0, 0, count - 1));
    const input = html("input", { type: "number", min: 0, max: count - 1, "aria-label": label, onchange });
    return input;
  };
  const [blockInput, threadInput] = [number("Block", count, pickBlock), number("Thread", picture.threads, pickThread)];
  const [panels, legend] = [html("div", { class: "panels" }), html("div", { class: "legend" })];
  const status = html("p", { role: "status", id: "thread" });
  const map = mapView(
    picture,
    () => outputs,
    (place) => {
      pickedPlace = place.map((at, side) => (at + 0.5) / (whole[side][1] + 1));
      pickBlock(blockAt(picture, block, place));
    },
  );

  function pickBlock(picked) {
    block = blockInput.value = picked;
    const cells = traceBlock(picture, block);
    if (cells[0].size) outputs = boxOf([...cells[0].values()].map(({ at }) => at));
    views = picture.panels.map((panel, n) =>
      panelView(panel, cells[n], outputs, room - (room > 3 * MAP_SIZE ? MAP_SIZE + 20 : 0), pickThread),
    );
    show(
      panels,
      [...views.slice(1), views[0]].map((view) => view.element),
    );
    const swatch = (name, label) => html("span", {}, html("i", { style: `background: var(--${name})` }), label);
    const kinds = Object.entries(KINDS).filter(([kind]) => views.some((view) => view.kinds.has(kind)));
    show(
      legend,
      [...kinds, ...Object.entries(MARKS)].map((entry) => swatch(...entry)),
    );
    map.draw();
    pickThread(thread);
  }

  function pickThread(picked = thread, where = "") {
    thread = threadInput.value = picked;
    const touched = picture.panels.map(() => ({ loads: new Set(), reads: new Set(), writes: new Set() }));
    walk(picture, block, thread, (panel, action, address) => {
      touched[panel][action === "store" ? "writes" : picture.panels[panel].kind === "shared" ? "reads" : "loads"].add(
        address,
      );
    });
    const facts = [];
    for (const { sheet, background } of views) sheet.pen.putImageData(background, 0, 0);
    for (const mark of Object.keys(MARKS)) {
      views.forEach(({ sheet }, n) => {
        const [addresses, style] = [touched[n][mark], colour(mark)];
        for (const address of addresses) sheet.fill(projectors[n](address), style, mark === "writes" ? 0.22 : 0.12);
        if (addresses.size) facts.push(`${mark} ${addresses.size} of ${picture.panels[n].name}`);
      });
    }
    const own = [...touched[0].writes].map(projectors[0]);
    if (own.length && picture.panels[1]?.needs)
      views[1].sheet.outline(neededBy(picture.panels[1], boxOf(own)), colour("ink"));
    status.textContent = `Thread ${thread}, of warp ${thread >> 5}, ${facts.join(", ") || "touches none of these"}. ${where}`;
  }

  pickBlock(
    pickedPlace
      ? blockAt(
          picture,
          block,
          pickedPlace.map((share, side) => Math.floor(share * (whole[side][1] + 1))),
        )
      : block,
  );
  return [
    html(
      "div",
      { class: "controls" },
      html("label", {}, "Block ", blockInput, ` of ${amount(count)}`),
      html("label", {}, "Thread ", threadInput, ` of ${picture.threads}`),
      html("span", { class: "faint" }, "Point at an element to follow its thread. The frame is what its outputs need."),
    ),
    html("div", { class: "block" }, map.element, panels),
    legend,
    status,
    !picture.exact && html("p", { class: "faint" }, "Its loops are long, so this shows a sample of their steps."),
  ];
}
