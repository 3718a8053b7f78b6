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
    bars = axes.barh(names, walls, color="#b8bec6", label="the rest of the wall time")
    axes.bar_label(bars, [f"{duration(w)}, {walls[0] / w:.1f}x" for w in walls], padding=10)
    ends = [0.0] * len(sides)
    for stage, (label, colour) in _STAGES.items():
        seconds = [side.median(stage) for side in sides]
        axes.barh(names, seconds, left=ends, color=colour, label=label)
        ends = [end + more for end, more in zip(ends, seconds, strict=True)]
    axes.invert_yaxis()
    axes.set(
        xlabel="seconds a scan, array in to mask out; each stage is its own median",
        xlim=(0, 1.17 * max(walls)),
    )
    axes.set_title(caption, fontsize=8, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(file)
