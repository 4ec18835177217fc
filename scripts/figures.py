"""Writes the tables of docs/benchmarks.md and the README's charts from docs/figures.json.

    python scripts/figures.py [TABLE RUN.json]

With a file from `tilewright bench --json`, its figures first replace those that TABLE has for the same rows. TABLE is
`models`, `forward`, `outside` or `training`, or else the command's arguments that label a row of the other ways.
The file has one card. A figure from another card names that.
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
DEFAULT_FLAGS = {"default backend": "the backend, beside torch.compile", "eager enable": "enable, beside eager PyTorch"}


def rounded(figures):
    return {name: round(figure, 3) for name, figure in figures.items()}


def other_card(run, usual):
    return {} if run["machine"]["gpu"] == usual else {"gpu": run["machine"]["gpu"]}


def take_models(figures, run):
    for row in run["results"]:
        times = {"ratio": row["ratio"], "ours_ms": row["ours_us"] / 1e3, "peer_ms": row["peer_us"] / 1e3}
        figures["models"][row["family"]][row["name"]] = rounded(times) | other_card(run, figures["gpu"])


def take_layers(figures, table, run):
    layout = run["method"]["layout"]
    for family, summary in run["families"].items():
        # Products and 1-D layers have one layout whatever the run's is, and so one column.
        if layout in figures[table].setdefault(family, {layout: {}}):
            shares = (row["floor_us"] / row["ours_us"] for row in run["results"] if row["family"] == family)
            own = rounded(summary | {"floor_share": statistics.geometric_mean(shares)})
            figures[table][family][layout] = own | other_card(run, figures["gpu"])


def take(figures, table, run):
    if table == "models":
        take_models(figures, run)
    elif table in ("forward", "outside", "training"):
        take_layers(figures, table, run)
    else:
        (summary,) = run["families"].values()
        figures["ways"][table] = rounded(summary) | other_card(run, figures["gpu"])


def number(figure):
    return f"{figure:.0f}" if figure >= 10 else f"{figure:.2f}"


def short_name(gpu):
    """As far as the first word with a digit, and without the maker's names."""
    return re.sub(r"NVIDIA |GeForce |(?<=\d) .*", "", gpu)


def card_suffix(row):
    return f", {short_name(row['gpu'])}" if "gpu" in row else ""


def cards_of(rows, usual):
    return " or ".join(sorted({short_name(row.get("gpu", usual)) for row in rows}))


def ratios(summary):
    return f"{number(summary['geomean'])} / {number(summary['worst'])}{card_suffix(summary)}" if summary else ""


def layer_rows(families):
    yield "family", *LAYOUTS, "floor's share, last / first"
    for family, layouts in families.items():
        summaries = [layouts.get(layout, {}) for layout in LAYOUTS]
        shares = " / ".join(number(each["floor_share"]) for each in summaries if "floor_share" in each)
        yield f"`{family}`", *map(ratios, summaries), shares


def model_cell(row):
    return f"{number(row['ratio'])} ({row['ours_ms']:.2f} against {row['peer_ms']:.2f} ms{card_suffix(row)})"


def model_rows(figures, families):
    columns = {family: figures["models"][family] for family in families}
    yield "model", *(f"`{family}`" for family in columns)
    for name in dict.fromkeys(name for column in columns.values() for name in column):
        yield f"`{name}`", *(model_cell(column[name]) if name in column else "" for column in columns.values())
    seven = figures["models"]["enable"].keys()
    geomeans = (statistics.geometric_mean(column[name]["ratio"] for name in seven) for column in columns.values())
    yield "geomean of the seven", *map(number, geomeans)


def tables(figures):
    ways = [(f"`{arguments}`", ratios(summary)) for arguments, summary in figures["ways"].items()]
    return {
        "default": model_rows(figures, DEFAULT_FLAGS),
        "tuned": model_rows(figures, ("backend", "enable")),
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


def draw(path, series, title, ratio_name, ticks):
    """`series` has two dicts of ratios by row. Their bars lie side by side, and start at 1."""
    rows = list(dict.fromkeys(row for ratios in series.values() for row in ratios))
    figure = Figure(figsize=(8, 0.9 + len(rows) / 3), layout="constrained")
    axes = figure.subplots()
    for side, (label, ratios) in enumerate(series.items()):
        places = [rows.index(row) + 0.4 * side - 0.2 for row in ratios]
        bars = axes.barh(places, [each - 1 for each in ratios.values()], 0.38, left=1, label=label)
        axes.bar_label(bars, [*map(number, ratios.values())], padding=3, fontsize="small")
    least = min(min(ratios.values()) for ratios in series.values())
    axes.set(xscale="log", xlim=(1 if least >= 1 else 0.85 * least, ticks[-1]), xlabel=ratio_name)
    axes.set(title=title, ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks(ticks, map(str, ticks))
    axes.tick_params(which="minor", labelbottom=False)
    axes.set_yticks(range(len(rows)), [row.replace("_", " ") for row in rows])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def draw_charts(figures, folder):
    models = {
        label: {name: row["ratio"] for name, row in figures["models"][family].items()}
        for family, label in DEFAULT_FLAGS.items()
    }
    rows = (row for each in DEFAULT_FLAGS for row in figures["models"][each].values())
    title = f"Whole models with default flags on an {cards_of(rows, figures['gpu'])}"
    draw(folder / "models.svg", models, title, "the peer's time over ours", [1, 1.5, 2, 3, 5, 10, 15])
    layers = {
        layout: {family: each[layout]["geomean"] for family, each in figures["forward"].items() if layout in each}
        for layout in LAYOUTS
    }
    rows = (row for each in figures["forward"].values() for row in each.values())
    title = f"Forward layers in fp16 on an {cards_of(rows, figures['gpu'])}"
    ratio_name = "cuDNN's or cuBLAS's time over ours, as a geomean"
    draw(folder / "speed.svg", layers, title, ratio_name, [1, 2, 5, 10, 20, 50, 100])


if __name__ == "__main__":
    figures, page = json.loads((DOCS / "figures.json").read_text()), DOCS / "benchmarks.md"
    if sys.argv[1:]:
        table, run = sys.argv[1:]
        take(figures, table, json.loads(Path(run).read_text()))
        (DOCS / "figures.json").write_text(json.dumps(figures, indent=1) + "\n")
    page.write_text(with_tables(page.read_text(), figures))
    draw_charts(figures, DOCS)
