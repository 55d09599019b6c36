// Walks a kernel's cost tree, as block.py wrote it, for one thread of one block.

const modulo = (value, divisor) => value - Math.floor(value / divisor) * divisor;

const OPERATORS = {
  "//": (value, divisor) => Math.floor(value / divisor),
  "%": modulo,
  "*": (...factors) => factors.reduce((product, factor) => product * factor),
  nearest: (at, length) => clamp(at, 0, length - 1),
  wrap: modulo,
  reflect: (at, length) => Math.min(modulo(at, 2 * length), modulo(-1 - at, 2 * length)),
  mirror: (at, length) => Math.min(...[at, -at].map((each) => modulo(each, Math.max(2 * length - 2, 1)))),
};

function evaluate(index, counters) {
  let total = index[0];
  for (let n = 1; n < index.length; n++) {
    const [factor, atom] = index[n];
    total +=
      factor *
      (atom.length ? OPERATORS[atom[0]](...atom.slice(1).map((each) => evaluate(each, counters))) : counters[atom]);
  }
  return total;
}

// The counters that a block starts with: its place in x, y and z.
function placeOf({ grid }, block) {
  return [block % grid[0], Math.floor(block / grid[0]) % grid[1], Math.floor(block / grid[0] / grid[1])];
}

// Calls `visit(panel, action, address)` for each element that the thread loads, copies or stores.
function walk(picture, block, thread, visit) {
  const counters = [...placeOf(picture, block), thread];

  function bulk(node, axis, address) {
    if (axis === node.box.length) return visit(node.panel, node.action, address);
    const first = evaluate(node.corner[axis], counters);
    for (let n = 0; n < node.box[axis]; n++) {
      const at = first + n * node.steps[axis];
      if (at >= 0 && at < node.shape[axis]) bulk(node, axis + 1, address * node.shape[axis] + at);
    }
  }

  function run(nodes) {
    for (const node of nodes) {
      if (node.gaps) run(node.sides[node.gaps.every((gap) => evaluate(gap, counters) <= 0) ? 0 : 1]);
      else if (node.body) for (counters[node.slot] of node.values) run(node.body);
      else if (node.box) bulk(node, 0, 0);
      else if (thread % 32 < (node.lanes || 32)) {
        const first = evaluate(node.address, counters);
        for (let n = 0; n < node.count; n++) visit(node.panel, node.action, first + n);
      }
    }
  }

  run(picture.tree);
}

// A function from an address to the row and the column at which a panel draws it.
function projector({ shape, plane }) {
  const [down, across] = plane.map((axis) => {
    const stride = shape.slice(axis + 1).reduce((product, length) => product * length, 1);
    return axis === null ? () => 0 : (address) => Math.floor(address / stride) % shape[axis];
  });
  return (address) => [down(address), across(address)];
}

// The cells that a block touches in each panel, by "row column", each with the first thread that does.
function traceBlock(picture, block) {
  const cells = picture.panels.map(() => new Map());
  const projectors = picture.panels.map(projector);
  for (let thread = 0; thread < picture.threads; thread++) {
    walk(picture, block, thread, (panel, action, address) => {
      const at = projectors[panel](address);
      const key = at.join(" ");
      if (!cells[panel].has(key)) cells[panel].set(key, { at, thread, actions: new Set() });
      const cell = cells[panel].get(key);
      if (action === "store" && !cell.actions.has(action)) cell.thread = thread;
      cell.actions.add(action);
    });
  }
  return cells;
}

// The first and the last of some places, down and across.
function boxOf(places) {
  const box = [
    [Infinity, -Infinity],
    [Infinity, -Infinity],
  ];
  for (const at of places)
    box.forEach((ends, side) => ends.splice(0, 2, Math.min(ends[0], at[side]), Math.max(ends[1], at[side])));
  return box;
}

// The box of the source that a box of outputs needs, before any border folds it.
function neededBy(source, box) {
  return source.needs.map(({ spans, shift }, side) => {
    const ends = box[side].flatMap((at) =>
      spans[modulo(at, spans.length)].map((end) => end + Math.floor(at / spans.length) * shift),
    );
    return [Math.min(...ends), Math.max(...ends)];
  });
}

// The block that stores this place of the output, in the same plane as `current` does.
function blockAt(picture, current, place) {
  const { plane, shape } = picture.panels[0];
  const cornerOf = (block) => picture.corner.map((index) => evaluate(index, placeOf(picture, block)));
  const wanted = cornerOf(current).map((at, axis) => (plane.includes(axis) ? place[plane.indexOf(axis)] : at));
  const [count, nearest] = [picture.grid[0] * picture.grid[1] * picture.grid[2], [[Infinity], [Infinity]]];
  for (let block = 0; block < count; block++) {
    const gaps = cornerOf(block).map((at, axis) => wanted[axis] - at);
    const distance = gaps.reduce((sum, gap, axis) => sum * shape[axis] + gap, 0);
    // A tile starts before the place on every axis. A run of outputs may start further along an earlier row.
    const tile = gaps.every((gap, axis) => (plane.includes(axis) ? gap >= 0 : gap === 0));
    [tile, distance >= 0].forEach(
      (fits, kind) => fits && distance < nearest[kind][0] && (nearest[kind] = [distance, block]),
    );
  }
  const found = nearest.map(([, block]) => block).filter((block) => block !== undefined);
  return (
    found.find((block) => found[0] === found.at(-1) || traceBlock(picture, block)[0].has(place.join(" "))) ??
    found[0] ??
    current
  );
}
