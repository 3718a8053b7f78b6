"""Which values a mask holds, and their names. `add` decides that here, and stores it."""

from collections.abc import Sequence

from monai_triton_server.plan.ops import DecodeOp
from monai_triton_server.plan.ops.decoding import Argmax, Discretise, Regions
from monai_triton_server.plan.stored import Label, SpecError


def mask_labels(decoding: Sequence[DecodeOp], classes: Sequence[str]) -> tuple[Label, ...]:
    """The labels that these ops make of a network's scores for `classes`."""
    if not any(isinstance(op, Argmax | Discretise) for op in decoding):
        raise SpecError("the postprocessing has no AsDiscreted, so it gives scores and not a mask")
    if regions := next((op for op in decoding if isinstance(op, Regions)), None):
        values = sorted(set(regions.table) - {0})
        return tuple(Label(value=v, name=_region_name(regions.table, v, classes)) for v in values)
    if Argmax() in decoding and not any(
        isinstance(op, Discretise) and op.one_hot for op in decoding
    ):
        return tuple(Label(value=i, name=name) for i, name in enumerate(classes) if i)
    return tuple(Label(value=1, name=name, channel=i) for i, name in enumerate(classes))


def _region_name(table: Sequence[int], value: int, regions: Sequence[str]) -> str:
    """A label is the region that gives it, less the regions that take precedence."""
    own = next((r for r in range(len(regions)) if table[1 << r] == value), None)
    if own is None:
        return f"label {value}"
    above = [name for r, name in enumerate(regions) if table[1 << r | 1 << own] != value]
    return f"{regions[own]} outside {' and '.join(above)}" if above else regions[own]
