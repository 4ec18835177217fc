"""Writes the tables of docs/benchmarks.md and the README's chart from docs/figures.json.

    python scripts/figures.py [TABLE RUN.json]

With a file from `tilewright bench --json`, its figures first replace those that TABLE has for the same rows. TABLE is
`models`, `forward`, `outside` or `training`, or else the command's arguments that label a row of the other ways.
"""

import json
import re
import statistics
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
LAYOUTS = "channels-last", "channels-first"


def rounded(figures):
    return {name: round(figure, 3) for name, figure in figures.items()}


def take(figures, table, run):
    if run["machine"]["gpu"] != figures["gpu"]:
        raise SystemExit(f"the manual's figures are from an {figures['gpu']}, and these from {run['machine']['gpu']}")
    if table == "models":
        for row in run["results"]:
            times = {"ratio": row["ratio"], "ours_ms": row["ours_us"] / 1e3, "peer_ms": row["peer_us"] / 1e3}
            figures["models"][row["family"]][row["name"]] = rounded(times)
    elif table in ("forward", "outside", "training"):
        for family, summary in run["families"].items():
            shares = (row["floor_us"] / row["ours_us"] for row in run["results"] if row["family"] == family)
            own = summary | {"floor_share": statistics.geometric_mean(shares)}
            figures[table].setdefault(family, {})[run["method"]["layout"]] = rounded(own)
    else:
        (summary,) = run["families"].values()
        figures["ways"][table] = rounded(summary)


def number(figure):
    return f"{figure:.0f}" if figure >= 10 else f"{figure:.2f}"


def ratios(summary):
    return f"{number(summary['geomean'])} / {number(summary['worst'])}" if summary else ""


def layer_rows(families):
    yield "family", *LAYOUTS, "floor's share, last / first"
    for family, layouts in families.items():
        summaries = [layouts.get(layout, {}) for layout in LAYOUTS]
        shares = " / ".join(number(each["floor_share"]) for each in summaries if "floor_share" in each)
        yield f"`{family}`", *map(ratios, summaries), shares


def model_cell(row):
    times = " ({ours_ms:.2f} against {peer_ms:.2f} ms)".format(**row) if "ours_ms" in row else ""
    return number(row["ratio"]) + times if row else ""


def model_rows(models, families):
    columns = {family: models[family] for family in families if models[family]}
    yield "model", *(f"`{family}`" for family in columns)
    for name in dict.fromkeys(name for column in columns.values() for name in column):
        yield f"`{name}`", *(model_cell(column.get(name, {})) for column in columns.values())
    seven = models["backend"].keys()
    whole = [
        [column[name]["ratio"] for name in seven] if column.keys() >= seven else None for column in columns.values()
    ]
    if any(whole):
        yield "geomean of the seven", *(number(statistics.geometric_mean(each)) if each else "" for each in whole)


def tables(figures):
    ways = [(f"`{arguments}`", ratios(summary)) for arguments, summary in figures["ways"].items()]
    return {
        "default": model_rows(figures["models"], ("default backend", "eager enable")),
        "tuned": model_rows(figures["models"], ("backend", "enable")),
        "ways": [("`tilewright bench` with", "geomean / worst"), *ways],
    } | {name: layer_rows(figures[name]) for name in ("forward", "outside", "training")}


def with_tables(page, figures):
    """Each table follows a comment with its name."""
    for name, (header, *rows) in tables(figures).items():
        lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in row) + "\n" for row in (header, *rows)]
        lines.insert(1, "|---" * len(header) + "|\n")
        marker = f"<!-- table: {name} -->\n"
        page = re.sub(rf"{marker}(\n?(\|.*\n)+)?", f"{marker}\n{''.join(lines)}", page)
    return page


def draw(figures, path):
    families, figure = figures["forward"], Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for side, layout in enumerate(LAYOUTS):
        places = {row + 0.4 * side - 0.2: each for row, each in enumerate(families.values())}
        found = {place: each[layout]["geomean"] for place, each in places.items() if layout in each}
        bars = axes.barh(list(found), [each - 1 for each in found.values()], 0.38, left=1, label=layout)
        axes.bar_label(bars, [*map(number, found.values())], padding=3, fontsize="small")
    axes.set(xscale="log", xlim=(1, 80), xlabel="cuDNN's or cuBLAS's time over ours, as a geomean")
    axes.set(title=f"Forward layers in fp16 on an {figures['gpu']}", ylim=(len(families) - 0.4, -0.6))
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], map(str, ticks))
    axes.set_yticks(range(len(families)), [family.replace("_", " ") for family in families])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    figures, page = json.loads((DOCS / "figures.json").read_text()), DOCS / "benchmarks.md"
    if sys.argv[1:]:
        table, run = sys.argv[1:]
        take(figures, table, json.loads(Path(run).read_text()))
        (DOCS / "figures.json").write_text(json.dumps(figures, indent=1) + "\n")
    page.write_text(with_tables(page.read_text(), figures))
    draw(figures, DOCS / "speed.svg")
