"""A run as a picture: a panel for each metric, a bar for each server's median and range."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from splitserve.tools.bench.comparison import compare, rounded
from splitserve.tools.bench.results import Results

_COLUMNS = 3


def plot(results: Results, path: Path) -> None:
    rows = compare(results)
    columns = min(_COLUMNS, len(rows))
    lines = math.ceil(len(rows) / columns)
    figure = Figure(figsize=(max(4 * columns, 7), 1.7 * lines + 0.5), layout="constrained")
    figure.suptitle(results.setting, wrap=True, parse_math=False)
    for index, row in enumerate(rows, start=1):
        axes = figure.add_subplot(lines, columns, index)
        for place, (name, spread) in enumerate(row.spreads.items()):
            bar = axes.barh(
                place,
                spread.median,
                xerr=[[spread.median - spread.low], [spread.high - spread.median]],
                color="tab:blue" if name == results.servers[0] else "silver",
            )
            axes.bar_label(bar, [rounded(spread.median)], padding=4)
        better = "higher" if row.metric.higher_is_better else "lower"
        axes.set_title(f"{row.metric.name}, {row.metric.unit} ({better} is better)", fontsize=10)
        axes.set_yticks(range(len(row.spreads)), list(row.spreads), parse_math=False)
        axes.set_xlim(0, 1.25 * max(spread.high for spread in row.spreads.values()) or 1)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
