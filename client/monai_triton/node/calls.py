"""What senders' associations show of whether a series is whole. DICOM itself does not say."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from monai_triton.node.spool import Key

Caller = tuple[str, str]  # an AE title and an address


@dataclass(eq=False)
class Visit:
    """What one association has brought of one series. Its times are by `time.monotonic`."""

    caller: Caller
    first_at: float = field(default_factory=time.monotonic)
    last_at: float = field(default_factory=time.monotonic)
    images: dict[Key, str] = field(default_factory=dict)  # each one's number, as they came
    added: int = 0  # how many of them the series lacked
    changed: bool = False  # whether any was more than a copy
    stored: bool = True  # whether the last one was
    finished: bool = False  # whether the sender is known to have sent all that it meant to

    @property
    def broken(self) -> bool:
        """Once it is over: whether it has left the series in doubt."""
        return self.changed and not self.finished

    @property
    def next_number(self) -> int | None:
        """Of the image that would have come next, if they came in the order of their numbers."""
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
    """An association."""

    caller: Caller
    visits: dict[str, Visit] = field(default_factory=dict)  # by the series' ID
    expected: str | None = None  # the series that it may continue
    understood: bool = True  # whether each of its images could be put with a series
    _orderly: bool = True  # whether it has sent one series after the other

    @property
    def series(self) -> list[str]:
        """Those of which it may yet bring more."""
        return list(self.visits) or list(filter(None, [self.expected]))

    def brings(self, id: str, key: Key, number: str) -> Visit:
        """Note an image."""
        visit = self.visits.setdefault(id, Visit(self.caller))
        self._orderly &= id == next(reversed(self.visits))
        visit.images[key], visit.last_at, visit.stored = number, time.monotonic(), True
        return visit

    def end(self, *, released: bool) -> None:
        """An orderly sender is done with a series when it goes on to the next."""
        if self.expected and not self.visits and not (released and self.understood):
            self.visits[self.expected] = Visit(self.caller, changed=True)
        for later, visit in enumerate(reversed(self.visits.values())):
            done = released or (self._orderly and later > 0)
            visit.finished = done and self.understood and visit.stored


def comes_singly(visits: Sequence[Visit]) -> bool:
    """Whether each image has its own association, whose end then says nothing of the series."""
    return len(visits) > 1 and all(len(visit.images) == 1 for visit in visits[-2:])


def is_resent(visits: Sequence[Visit], count: int) -> bool:
    """Whether all of a series' `count` images have come again since it was last cut off."""
    return len({key for visit in _since_cut(visits) for key in visit.images}) >= count


def is_resumed(visits: Sequence[Visit]) -> bool:
    """Whether a sender has gone on with it, and finished. One image may be only a stray."""
    return sum(visit.added for visit in _since_cut(visits)) > 1


def _since_cut(visits: Sequence[Visit]) -> list[Visit]:
    """By the time of its last image, since we may learn of a lost connection a minute later."""
    cut_at = max((visit.last_at for visit in visits if visit.broken), default=-math.inf)
    return [visit for visit in visits if visit.finished and visit.first_at > cut_at]
