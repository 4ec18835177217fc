"""Draws docs/speed.svg, the README's chart, from the table of forward results in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def geomeans():
    """By family: channels-last and channels-first, or None where there is no figure."""
    table = (DOCS / "benchmarks.md").read_text().split("### Forward")[1].split("###")[0]
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]*)[^|]*\| ([\d.]*)", table, re.MULTILINE)
    return {family: [figure or None for figure in figures] for family, *figures in rows}


def draw(path):
    families, figure = geomeans(), Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for side, layout in enumerate(("channels-last", "channels-first")):
        found = {row + 0.4 * side - 0.2: each[side] for row, each in enumerate(families.values()) if each[side]}
        bars = axes.barh(list(found), [float(each) - 1 for each in found.values()], 0.38, left=1, label=layout)
        axes.bar_label(bars, list(found.values()), padding=3, fontsize="small")
    axes.set(xscale="log", xlim=(1, 80), xlabel="cuDNN's or cuBLAS's time over ours, as a geomean")
    axes.set(title="Forward layers in fp16 on an NVIDIA H100 80GB HBM3", ylim=(len(families) - 0.4, -0.6))
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], map(str, ticks))
    axes.set_yticks(range(len(families)), [family.replace("_", " ") for family in families])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(DOCS / "speed.svg")
