"""The time of each stage, as bars."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.parts.speed import Side
from benchmarks.tables import duration

_STAGES = {
    "pre": ("pre-transforms", "#e69f00"),
    "network": ("network and blending", "#0072b2"),
    "post": ("post-transforms", "#d55e00"),
}


def draw(sides: list[Side], caption: str, file: Path) -> None:
    """A bar for each side, split into its stages."""
    figure = Figure(figsize=(9, 1.5 + 0.36 * len(sides)), dpi=110, layout="constrained")
    axes = figure.subplots()
    names, walls = [side.name for side in sides], [side.median("wall") for side in sides]
    axes.barh(names, walls, color="#b8bec6", label="the rest of the wall time")
    ends = [0.0] * len(sides)
    for stage, (label, colour) in _STAGES.items():
        seconds = [side.median(stage) for side in sides]
        axes.barh(names, seconds, left=ends, color=colour, label=label)
        ends = [end + more for end, more in zip(ends, seconds, strict=True)]
    ends = [max(pair) for pair in zip(ends, walls, strict=True)]  # medians need not add up
    for row, (wall, end) in enumerate(zip(walls, ends, strict=True)):
        axes.text(end, row, f"  {duration(wall)}, {walls[0] / wall:.1f}x", va="center")
    axes.invert_yaxis()
    axes.set(
        xlabel="seconds a scan, array in to mask out; each stage is its own median",
        xlim=(0, 1.17 * max(ends)),
    )
    axes.set_title(caption, fontsize=8, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(file)
