"""The bundles that `add` knows by name."""

from pathlib import Path

_HERE = Path(__file__).parent
RECIPES = {
    **{configs.parent.name: configs.parent for configs in sorted(_HERE.glob("*/configs"))},
    "demo": _HERE.parents[1] / "demo/bundle",
}
