"""Draw the headline chart from a saved run: `python -m benchmarks.chart run.json chart.svg`."""

import argparse
import json
import math
from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.tables import format_ratio

PANELS = {
    "gradtape": "GradientTape\nover the fastest of eager PyTorch, TensorFlow and autograd",
    "gt.function": "gt.function\nover the fastest of those, jax.jit, tf.function and torch.compile",
}
FASTER, SLOWER, INK = "#2a6fb0", "#c8572d", "#333333"
# Text stays text, and the same run always gives the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "gradtape", "font.size": 9}


def draw(results: Path, picture: Path) -> None:
    """Draw each workload's speed over its fastest peer, in the format of `picture`'s suffix."""
    saved = json.loads(results.read_text())
    grid = report.to_grid(saved["records"])
    names = [name for name in PANELS if report.speed_ups(grid, name)]
    if not names:
        raise ValueError(f"{results} has no workload that both gradtape and a peer finished")
    with matplotlib.rc_context(STYLE):
        figure = Figure((1.4 + 4.4 * len(names), 1.6 + 0.22 * len(grid)), layout="constrained")
        panels = figure.subplots(1, len(names), sharex=True, sharey=True, squeeze=False)[0]
        for axes, name in zip(panels, names, strict=True):
            _draw_panel(axes, grid, name)
        panels[0].invert_yaxis()
        figure.supxlabel(saved["machine"].replace("; ", "\n"), fontsize=7, color=INK)
        figure.savefig(picture, metadata={"Date": None})


def _draw_panel(axes: Axes, grid: report.Grid, name: str) -> None:
    ratios = report.speed_ups(grid, name)
    rows = [ratios.get(case) for case in grid] + [geometric_mean(ratios.values())]
    # On a logarithmic scale, twice as slow is as long a bar as twice as fast.
    lengths = [math.log2(ratio or 1) for ratio in rows]
    colours = [FASTER if length >= 0 else SLOWER for length in lengths]
    bars = axes.barh([*grid, "geometric mean"], lengths, color=colours, height=0.7)
    labels = [format_ratio(ratio) if ratio else "no result" for ratio in rows]
    axes.bar_label(bars, labels, padding=3, fontsize=8)[-1].set_fontweight("bold")
    axes.axvline(0, color=INK, linewidth=0.8)
    axes.axhline(len(grid) - 0.5, color=INK, linewidth=0.4)
    axes.use_sticky_edges = False
    axes.margins(x=0.18, y=0.01)
    axes.locator_params(axis="x", integer=True)
    axes.xaxis.set_major_formatter(lambda power, _: f"{2**power:.3g}x")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title(f"Speed of {PANELS[name]}", fontsize=9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="a file from `python -m benchmarks --json`")
    parser.add_argument("picture", type=Path, help="the SVG file to write")
    draw(**vars(parser.parse_args()))
