// Listings of loops and code. Each line knows the directives that shaped it.

const KEYWORDS = "for|if|else|in|const|auto|return|void|static|struct|extern|blocks|threads|#pragma|__\\w+";
const tokens = (comment) => new RegExp(`(${comment}.*)|((?<!\\w)(?:${KEYWORDS})\\b)|(\\b\\d[\\w.]*)`, "g");
const [CODE_TOKENS, LOOP_TOKENS] = ["//", "#"].map(tokens); // loops are written as Python is, where `//` divides

function highlighted(text, isCode) {
  const parts = [];
  let end = 0;
  for (const { 0: token, 1: comment, 2: keyword, index } of text.matchAll(isCode ? CODE_TOKENS : LOOP_TOKENS)) {
    parts.push(
      text.slice(end, index),
      html("span", { class: comment ? "comment" : keyword ? "keyword" : "number" }, token),
    );
    end = index + token.length;
  }
  return [...parts, text.slice(end)];
}

// `point` is given the directives of the line under the pointer, or under the cursor that the arrow keys move.
function listing(label, lines, isCode, point = () => {}) {
  const rows = lines.map(([text, , mark, directives]) =>
    html(
      "div",
      {
        class: "line",
        "data-mark": mark,
        "data-directives": directives.join(" "),
        onpointerenter: () => point(directives),
      },
      highlighted(text, isCode),
    ),
  );
  let cursor = -1;

  function move(down) {
    if (!down || !rows.length) return false;
    rows[cursor]?.classList.remove("cursor");
    cursor = clamp(cursor + down, 0, rows.length - 1);
    rows[cursor].classList.add("cursor");
    rows[cursor].scrollIntoView({ block: "nearest", inline: "start" });
    point(lines[cursor][3]);
  }
  const leave = () => point([]);
  const events = { onkeydown: onArrows(move), onpointerleave: leave, onblur: leave };
  return html("div", { class: "listing", tabindex: 0, role: "region", "aria-label": label, ...events }, rows);
}

function lightLines(root, directive) {
  for (const row of root.querySelectorAll(".line")) {
    row.classList.toggle("lit", row.dataset.directives.split(" ").includes(String(directive)));
  }
}
