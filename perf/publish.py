"""Writes the H100 baseline into the docs: a table and a chart for each suite."""

import re
from pathlib import Path
from typing import Any

from perf import baseline
from perf.case import FLOOR, OURS
from perf.report import tables

GPU = "NVIDIA H100 80GB HBM3"
DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "performance.md"
CHARTED = ("attention", "mla", "rmsnorm", "routing", "gather_tree", "wkv")
_COLOURS = ("#1b7f3b", "#d9822b", "#4c72b0", "#999999")
_LOG_SCALE_FROM = 20


def with_tables(text: str, results: list[dict[str, Any]]) -> str:
    """The text with what stands between `<!-- suite -->` and `<!-- end -->` rewritten."""
    for suite, table in tables(results).items():
        block = f"<!-- {suite} -->\n{table}\n<!-- end -->"
        text = re.sub(rf"<!-- {suite} -->.*?<!-- end -->", block, text, flags=re.DOTALL)
    return text


def _chart(suite: str, results: list[dict[str, Any]]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    names = [n for n in dict.fromkeys([OURS, *(n for r in results for n in r["us"])]) if n != FLOOR]
    figure = Figure(
        figsize=(8.5, 1.2 + 0.14 * (len(names) + 0.5) * len(results)), layout="constrained"
    )
    axes, height, longest = figure.subplots(), 0.8 / len(names), 0.0
    for index, (name, colour) in enumerate(zip(names, _COLOURS, strict=False)):
        rows = [row for row, result in enumerate(results) if name in result["us"]]
        ratios = [results[row]["us"][name] / results[row]["us"][FLOOR] for row in rows]
        places = [row + (index - (len(names) - 1) / 2) * height for row in rows]
        bars = axes.barh(places, ratios, height, color=colour, label=name)
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
        longest = max(longest, *ratios)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", label=FLOOR)
    axes.set_yticks(range(len(results)), [result["name"] for result in results], fontsize=8)
    axes.set(ylim=(len(results) - 0.5, -0.5), xlabel=f"time / floor on an {GPU}; lower is better")
    if longest > _LOG_SCALE_FROM:
        axes.set(xscale="log", xlim=(0.8, 3 * longest))
    figure.legend(loc="outside upper right", ncols=len(names) + 1, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": suite}):
        figure.savefig(DOCS / "charts" / f"{suite}.svg", metadata={"Date": None, "Creator": None})


def draw() -> None:
    results = baseline.read(GPU)["results"]
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8"), results), encoding="utf-8")
    (DOCS / "charts").mkdir(exist_ok=True)
    for suite in CHARTED:
        if rows := [result for result in results if result["suite"] == suite]:
            _chart(suite, rows)
