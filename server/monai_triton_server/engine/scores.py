"""What a network's scores say about the run that made them."""

import torch

from monai_triton.core.errors import ScanError
from monai_triton_server.engine.tiling.windows import Network

_SAMPLE = 4096


class FiniteNetwork:
    """Watches a network's scores: an argmax or a threshold would read NaN as background."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._sums: list[torch.Tensor] = []

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        scores = self._network(batch)
        self._sums.append(scores.sum())  # finite only if every score is
        return scores

    def check(self) -> None:
        """Raises if any score so far was not finite. Waits for the device once."""
        if self._sums:
            require_finite(torch.stack(self._sums))


def require_finite(scores: torch.Tensor) -> None:
    if not scores.isfinite().all():
        raise ScanError(
            "the network's scores are NaN or infinite, so there is no result: its weights are "
            "damaged, half precision has overflowed, or this image's values are far outside what "
            "it was trained on",
            "scores_not_finite",
        )


def came_from_half(scores: torch.Tensor) -> torch.Tensor:
    """Whether float32 scores were float16, which leaves their low bits zero. Does not wait."""
    flat = scores.reshape(-1)
    sample = flat[:: max(len(flat) // _SAMPLE, 1)]
    return (sample == sample.half().float()).all()
