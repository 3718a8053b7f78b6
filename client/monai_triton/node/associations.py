"""What senders' associations show of whether a series is whole. DICOM itself does not say."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from monai_triton.node.spool import ImageKey, SpoolEntry

Caller = tuple[str, str]  # an AE title and an address


@dataclass(eq=False)
class Transfer:
    """What one association has brought of one series. Times are by `time.monotonic`."""

    caller: Caller
    first_at: float = field(default_factory=time.monotonic)
    last_at: float = field(default_factory=time.monotonic)
    images: dict[ImageKey, str] = field(default_factory=dict)  # their numbers, as they came
    added: int = 0  # how many of the images the series lacked
    changed: bool = False  # whether any image was more than a copy
    stored: bool = True  # whether the last image was stored
    finished: bool = False  # whether the sender is known to have sent all that it meant to

    @property
    def broken(self) -> bool:
        """Whether the transfer, once it is over, has left the series in doubt."""
        return self.changed and not self.finished

    @property
    def next_number(self) -> int | None:
        """The number of the image that would have come next, if the images came in order."""
        try:
            numbers = [int(number) for number in self.images.values()]
        except ValueError:
            return None
        steps = {after - before for before, after in pairwise(numbers)}
        if len(numbers) < 3 or len(steps) > 1 or not self.stored:
            return None
        following = numbers[-1] + steps.pop()
        return following if following > 0 else None


@dataclass(eq=False)
class IncomingAssociation:
    """A sender's connection to the node, and what it has brought of each series."""

    caller: Caller
    transfers: dict[str, Transfer] = field(default_factory=dict)  # by the series' ID
    expected: str | None = None  # the series that it may continue
    understood: bool = True  # whether each of its images could be put with a series
    _orderly: bool = True  # whether it has sent one series after the other

    @property
    def series(self) -> list[str]:
        """The IDs of the series of which the sender may yet bring more."""
        return list(self.transfers) or list(filter(None, [self.expected]))

    def brings(self, id: str, key: ImageKey, number: str) -> Transfer:
        """Note an image, and return the transfer of its series."""
        transfer = self.transfers.setdefault(id, Transfer(self.caller))
        self._orderly &= id == next(reversed(self.transfers))
        transfer.images[key], transfer.last_at, transfer.stored = number, time.monotonic(), True
        return transfer

    def end(self, *, released: bool) -> None:
        """Mark the finished transfers. An orderly sender is done with a series when it starts the next."""
        if self.expected and not self.transfers and not (released and self.understood):
            self.transfers[self.expected] = Transfer(self.caller, changed=True)
        for later, transfer in enumerate(reversed(self.transfers.values())):
            done = released or (self._orderly and later > 0)
            transfer.finished = done and self.understood and transfer.stored


def comes_singly(transfers: Sequence[Transfer]) -> bool:
    """Return whether each image has its own association, whose end then proves nothing."""
    return len(transfers) > 1 and all(len(transfer.images) == 1 for transfer in transfers[-2:])


def doubts_after(
    transfers: Sequence[Transfer], entry: SpoolEntry, count_images: Callable[[], int]
) -> tuple[bool, tuple[int, ...]]:
    """Return a series' `cut` and `awaited` now that the last of its transfers has ended."""
    # A transfer was cut at its last image: a lost connection may be noticed only a minute later.
    cut_at = max((transfer.last_at for transfer in transfers if transfer.broken), default=-math.inf)
    last, since_cut = transfers[-1], [t for t in transfers if t.finished and t.first_at > cut_at]
    cut, awaited = entry.cut or last.broken, entry.awaited
    if last.broken and last.next_number:
        awaited = (*awaited, last.next_number)
    resent = {key for transfer in since_cut for key in transfer.images}
    if (cut or awaited) and len(resent) >= count_images():
        return False, ()
    resumed = sum(transfer.added for transfer in since_cut) > 1  # one image may be only a stray
    return cut and not resumed, awaited
