"""Draws docs/speed.png from the tables of docs/performance.md, so that each figure is recorded once."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def table(page: str, heading: str) -> dict[str, dict[str, str]]:
    """The first one under the heading, by row and column."""
    first = next(part for part in page.split(f"## {heading}\n")[1].split("\n\n") if part.startswith("|"))
    columns, _, *rows = ([element.strip() for element in line.strip("|").split("|")] for line in first.splitlines())
    return {row[0]: dict(zip(columns, row)) for row in rows}


def ratios(rows: dict[str, dict[str, str]], over: str, under: str) -> dict[str, float]:
    def time(element: str) -> float:
        return float(element.split()[0].replace(",", ""))

    return {name: time(row[over]) / time(row[under]) for name, row in rows.items() if row[over]}


def chart(page: str) -> Figure:
    filters = table(page, "Dense filters") | table(page, "Pipelines and other filters")
    panels = {
        "Filters: share of the hardware's limit": ratios(filters, "limit", "schedconv"),
        "float16 layers: speed-up over cuDNN": ratios(table(page, "Layers"), "cuDNN, bare", "float16"),
    }
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, 2), panels.items()):
        axes.barh(list(values), list(values.values()), zorder=2)
        axes.grid(axis="x")
        axes.axvline(1, color="black", linewidth=1)
        axes.set_title(title)
        axes.invert_yaxis()
    return figure


if __name__ == "__main__":
    chart((DOCS / "performance.md").read_text()).savefig(DOCS / "speed.png", dpi=90)
