"""Count the voxels that a pass gives to each structure, or nearly gives."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from monai_triton_server.engine.geometry.boxes import Box, bounding_box, crop
from monai_triton_server.engine.mask.components import largest_component
from monai_triton_server.engine.scores import DOUBT_LOGITS
from monai_triton_server.plan.focus import Structure


class LabelCounts:
    """Reads a pass's scores `within` a box, and counts each structure's voxels block by block."""

    def __init__(
        self,
        structures: Sequence[Structure],
        threshold: float | None,
        within: Box,
        block: Sequence[int],
        device: torch.device,
    ) -> None:
        self._structures, self._threshold, self._within = structures, threshold, within
        self._block = block
        self._blocks = in_blocks(within, block)
        sides = [(s.stop - s.start) * n for s, n in zip(self._blocks, block, strict=True)]
        self._flags = torch.zeros((2, len(structures), *sides), dtype=torch.bool, device=device)

    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        """Read the final scores of a box of the network's grid."""
        shared = [
            slice(max(a.start, b.start), min(a.stop, b.stop))
            for a, b in zip(box, self._within, strict=True)
        ]
        if any(side.start >= side.stop for side in shared):
            return
        scores = crop(scores, _counted_from(shared, [side.start for side in box]))
        origin = [s.start * n for s, n in zip(self._blocks, self._block, strict=True)]
        labelled, possible = crop(self._flags, _counted_from(shared, origin))
        bar = scores.amax(0) if self._threshold is None else self._threshold
        for number, structure in enumerate(self._structures):
            own = scores[structure.classes[0]]
            for other in structure.classes[1:]:
                own = torch.maximum(own, scores[other])
            lead = own - bar
            labelled[number], possible[number] = lead >= 0, lead > -DOUBT_LOGITS

    def counts(self, shape: Sequence[int]) -> torch.Tensor:
        """Return each structure's voxels in each block: those labelled, and those labelled or nearly."""
        sides = [-(-size // n) for size, n in zip(shape, self._block, strict=True)]
        counts = self._flags.new_zeros((*self._flags.shape[:2], *sides), dtype=torch.float32)
        for flags, target in zip(self._flags.flatten(0, 1), counts.flatten(0, 1), strict=True):
            if max(self._block) > 1:
                flags = F.avg_pool3d(flags[None].float(), tuple(self._block), divisor_override=1)[0]
            crop(target, self._blocks).copy_(flags)
        return counts

    def largest(self) -> list[torch.Tensor | int]:
        """Return the size of each structure's largest part, if only that is kept. Waits for the device."""
        sizes: list[torch.Tensor | int] = []
        for structure, labelled in zip(self._structures, self._flags[0], strict=True):
            box = structure.largest_of and bounding_box(labelled)
            sizes.append(largest_component(crop(labelled, box)).count_nonzero() if box else 0)
        return sizes


def in_blocks(box: Box, block: Sequence[int]) -> Box:
    """Return the blocks that hold some of a box's voxels."""
    return tuple(slice(s.start // n, -(-s.stop // n)) for s, n in zip(box, block, strict=True))


def _counted_from(box: Sequence[slice], origin: Sequence[int]) -> Box:
    return tuple(slice(s.start - a, s.stop - a) for s, a in zip(box, origin, strict=True))
