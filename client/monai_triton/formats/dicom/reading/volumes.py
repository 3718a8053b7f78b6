"""Split a series into its volumes: phases, passes, echoes, water and fat.

Tags are tried first, then the numbering, then the positions alone. What none of them can part
stays together, and `Pass.check` refuses it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, pairwise
from typing import Any

import numpy as np

from monai_triton.core.errors import ScanError
from monai_triton.formats.dicom.passes import GAP_FACTOR, JITTER_MM, SAME_POSITION_MM, Pass
from monai_triton.formats.dicom.slices import Mark, Slice

_MAX_STRAYS = 2
_MAX_PLANES = 64
_MAX_UNMARKED_PASSES = 16
_APART_STEPS = 10  # a gap of more steps parts two acquisitions; a shorter one is lost slices
# These change from slice to slice within a volume too, so they count for no more than numbering.
_CLOCKS = (Mark.TRIGGER, Mark.TIME)
_TAGS = tuple(mark for mark in Mark if mark not in _CLOCKS)


@dataclass
class Volume:
    """The slices of one scan, in no particular order."""

    slices: list[Slice]
    label: str = ""  # what tells it from the others, if a tag does
    passed_over: list[str] = field(default_factory=list)
    problem: ScanError | None = None  # why it cannot be read


def split(slices: Sequence[Slice], modality: str) -> list[Volume]:
    """A series' volumes. A copy of a slice stays with its original, to be compared on reading."""
    copies = defaultdict(list)
    for found in slices:
        same = (found.uid, found.frame, found.number, found.position, *found.marks.items())
        copies[same].append(found)
    originals = {id(same[0]): same for same in copies.values()}
    # Sorted, so that the result does not depend on the files' names.
    unique = sorted(
        (same[0] for same in copies.values()), key=lambda s: (s.number or 0, s.position, s.uid)
    )
    volumes = list(_by_plane(unique, modality))
    for volume in volumes:
        try:
            Pass(volume.slices, volume.slices[0].normal).check()
        except ScanError as error:
            volume.problem = volume.problem or error
        volume.slices = [copy for found in volume.slices for copy in originals[id(found)]]
    return volumes


def _by_plane(slices: list[Slice], modality: str) -> Iterator[Volume]:
    planes: list[list[Slice]] = []
    for found in slices:
        if plane := next((p for p in planes[:_MAX_PLANES] if p[0].parallel_to(found)), None):
            plane.append(found)
        else:
            planes.append([found])
    # Reformats often carry a reference picture, which lies in another plane.
    stacks = [plane for plane in planes if len(plane) > _MAX_STRAYS] or [max(planes, key=len)]
    strays = [s for plane in planes if not any(plane is stack for stack in stacks) for s in plane]
    if strays and len(strays) > min(_MAX_STRAYS * len(stacks), len(slices) - len(strays) - 2):
        problem = ScanError(
            f"its images differ in orientation, size or spacing ({stacks[0][0]} and {strays[0]}), "
            "so it is not one volume",
            "not_a_volume",
        )
        yield Volume(slices, problem=problem)
        return
    for stack in stacks:
        for volume in _within_plane(Pass(stack, stack[0].normal), modality):
            volume.passed_over += [f"{found} lies in another plane" for found in strays]
            yield volume


def _within_plane(whole: Pass, modality: str) -> list[Volume]:
    whole, notes = _without_seams(whole)
    parts, mark = _parts(whole, modality) if len(whole.distinct) > 1 else ([], None)
    kept = [part for part in parts if len(part.distinct) > 1]
    lone = [found for part in parts if len(part.distinct) == 1 for found in part.slices]
    notes += [f"{found} belongs to no pass" for found in lone]
    volumes = [] if kept else [Volume(whole.slices)]
    for part, label in zip(kept, _labels(kept, mark), strict=True):
        for volume in _within_plane(part, modality):
            volume.label = ", ".join(filter(None, [label, volume.label]))
            volumes.append(volume)
    for volume in volumes:
        volume.passed_over += notes
    return volumes


def _labels(parts: list[Pass], mark: Mark | None) -> list[str]:
    values = [{found.marks.get(mark) for found in part.slices} for part in parts if mark]
    if not mark or len(parts) < 2 or any(len(v) > 1 or None in v for v in values):
        return [""] * len(parts)
    words = [(f"{v:g}" if isinstance(v, float) else str(v)).split("\\") for (v,) in values]
    common = set(words[0]).intersection(*words)
    return [mark.value.format(" ".join(w for w in own if w not in common)) for own in words]


def _parts(whole: Pass, modality: str) -> tuple[list[Pass], Mark | None]:
    """No parts, if it is one volume or nothing tells how to part it."""
    regular = whole.even and not whole.repeats
    thickness_mm = whole.slices[0].thickness_mm
    # MR acquires the odd and the even slices of one volume in turn, and they may overlap a little.
    in_turns = modality == "MR"
    tiles = regular and whole.step_mm >= (0.7 if in_turns else 0.9) * (thickness_mm or 0)
    ignored = (Mark.ACQUISITION, Mark.INSTANCE) if tiles and in_turns else ()
    by_tag = [
        (_chains(chunks), mark)
        for mark in _TAGS
        if mark not in ignored
        and 1 < len(chunks := _chunks(whole, _value_of(mark))) <= (len(whole) + 1) / 2
    ]
    by_tag = [(parts, mark) for parts, mark in by_tag if not _joins_slabs(parts)]
    for parts, mark in by_tag:
        if _are_even(parts, 2 if whole.repeats else 3):
            return parts, mark
    for parts, mark in by_tag:
        if not tiles and _are_mingled(parts, whole):
            return parts, mark
    by_clock = (_chains(_chunks(whole, _value_of(mark))) for mark in _CLOCKS)
    unmarked = () if tiles and thickness_mm else _unmarked(whole)
    for parts in () if tiles and in_turns else chain(by_clock, unmarked):
        if _are_even(parts, 3) and _overlap(parts) and not _joins_slabs(parts):
            return parts, None
    return [], None


def _value_of(mark: Mark) -> Callable[[Slice], object]:
    return lambda found: found.marks.get(mark)


def _chunks(whole: Pass, value_of: Callable[[Slice], Any]) -> list[Pass]:
    """The slices of each value, in the values' order."""
    groups = defaultdict(list)
    for found in whole.slices:
        groups[value_of(found)].append(found)
    if len(groups) == 1:
        return [whole]
    values = sorted(groups, key=lambda value: (type(value).__name__, value))
    return [Pass(groups[value], whole.normal) for value in values]


def _chains(chunks: list[Pass]) -> list[Pass]:
    """Chunks that follow each other in one direction are one pass."""
    upwards = sorted(chunks, key=lambda chunk: chunk.heights_mm[0])
    if all(b.heights_mm[0] - a.heights_mm[-1] >= SAME_POSITION_MM for a, b in pairwise(upwards)):
        chunks = upwards  # no two overlap, so the order in which they were made does not matter
    chains, direction = [[chunks[0]]], 0
    for last, chunk in pairwise(chunks):
        up_mm = chunk.heights_mm[0] - last.heights_mm[-1]
        down_mm = last.heights_mm[0] - chunk.heights_mm[-1]
        step_mm = max(last.step_mm, chunk.step_mm) or np.inf
        way = 1 if up_mm > down_mm else -1
        if SAME_POSITION_MM <= max(up_mm, down_mm) <= _APART_STEPS * step_mm and way != -direction:
            chains[-1].append(chunk)
            direction = way
        else:
            chains.append([chunk])
            direction = 0
    return [Pass((s for c in own for s in c.slices), chunks[0].normal) for own in chains]


def _are_even(parts: list[Pass], least: int) -> bool:
    return len(parts) > 1 and all(part.even and len(part.distinct) >= least for part in parts)


def _overlap(parts: list[Pass]) -> bool:
    """Whether each shares more than a seam with the longest."""
    low, high = max(parts, key=len).heights_mm[[0, -1]]
    return all(
        min(high, part.heights_mm[-1]) - max(low, part.heights_mm[0]) > 1.01 * part.step_mm
        for part in parts
    )


def _joins_slabs(parts: list[Pass]) -> bool:
    """Whether a part joins one slab's last time point to the next slab's first, as in a cine CT."""
    starts, ends = defaultdict(set), defaultdict(set)
    places = [(*np.round(part.heights_mm[[0, -1]], 1), len(part)) for part in parts]
    for low, high, length in places:
        starts[low].add(length)
        ends[high].add(length)
    return any(
        length - first in ends[high] and 1 < first < length - 1
        for low, high, length in places
        for first in starts[low]
    )


def _are_mingled(parts: list[Pass], whole: Pass) -> bool:
    """Whether parts that are not all even, such as a phase that lacks a slice, are still apart."""
    lone = sum(len(part) for part in parts if len(part.distinct) == 1)
    if len(parts) < 2 or lone > min(_MAX_STRAYS, len(whole) - 3):
        return False
    owner = {id(found): index for index, part in enumerate(parts) for found in part.slices}
    changes = [owner[id(a)] != owner[id(b)] for a, b in pairwise(whole.slices)]
    shared = (whole.steps_mm[changes] < SAME_POSITION_MM).any()
    longest = max(parts, key=len)
    low, high = longest.heights_mm[[0, -1]]
    within = (whole.heights_mm >= low) & (whole.heights_mm <= high)
    intruders = np.count_nonzero(within) > len(longest)
    return bool(shared or sum(changes) > 2 * len(parts) or (longest.even and intruders))


def _unmarked(whole: Pass) -> Iterator[list[Pass]]:
    """Ways to part slices that no tag tells apart."""
    yield _by_numbering(whole)
    if whole.repeats:
        yield _by_turn_at_each_position(whole)
        return
    across, down = np.reshape(whole.slices[0].orientation, (2, 3))
    yield _chunks(whole, lambda s: (round(s.position @ across), round(s.position @ down)))
    if len({found.number for found in whole.slices}) > 2:  # each pass may be numbered from 1
        counters: dict[int | None, Iterator[int]] = defaultdict(count)
        yield _chunks(whole, lambda found: next(counters[found.number]))
    if not whole.even:
        yield _by_steps(whole)


def _by_numbering(whole: Pass) -> list[Pass]:
    """In the order of their numbers, a pass ends where the step changes."""
    if len({found.number for found in whole.slices} - {None}) < len(whole):
        return []
    order = sorted(range(len(whole)), key=lambda index: whole.slices[index].number or 0)
    runs: list[list[int]] = [[]]
    for index in order:
        steps_mm = np.diff(whole.heights_mm[[*runs[-1][-2:], index]])
        if len(steps_mm) == 2 and abs(steps_mm[1] - steps_mm[0]) > 2 * JITTER_MM:
            runs.append([])
        runs[-1].append(index)
    return [Pass((whole.slices[index] for index in run), whole.normal) for run in runs]


def _by_turn_at_each_position(whole: Pass) -> list[Pass]:
    """The first image at every position, then the second. Only an orderly numbering tells which."""
    turns = defaultdict(list)
    for start, stop in pairwise([*whole.distinct, len(whole)]):
        here = whole.slices[start:stop]
        if len({found.number for found in here} - {None}) < len(here):
            return []
        for turn, found in enumerate(sorted(here, key=lambda s: s.number or 0)):
            turns[turn].append(found)
    strides = {(b.number or 0) - (a.number or 0) for t in turns.values() for a, b in pairwise(t)}
    if len({abs(stride) for stride in strides}) != 1:
        return []
    return [Pass(slices, whole.normal) for slices in turns.values()]


def _by_steps(whole: Pass) -> list[Pass]:
    """Again and again, the longest evenly spaced run that starts at the lowest slice left."""
    parts: list[Pass] = []
    rest = whole
    while len(rest) > 2 and len(parts) < _MAX_UNMARKED_PASSES:
        seconds = range(1, min(len(rest), _MAX_UNMARKED_PASSES + 1))
        taken = max((set(_run(rest, second)) for second in seconds), key=len)
        part = Pass((s for i, s in enumerate(rest.slices) if i in taken), whole.normal)
        thickness_mm, *others = {found.thickness_mm for found in part.slices}
        if others or part.step_mm > GAP_FACTOR * (thickness_mm or np.inf):
            return []  # such a run is made of what is left of one pass
        parts.append(part)
        if len(part) == len(rest):
            return parts
        rest = Pass((s for i, s in enumerate(rest.slices) if i not in taken), whole.normal)
    return []


def _run(whole: Pass, second: int) -> list[int]:
    heights_mm, run = whole.heights_mm, [0, second]
    while True:
        step_mm = (heights_mm[run[-1]] - heights_mm[0]) / (len(run) - 1)
        slack_mm, next_mm = min(JITTER_MM, 0.2 * step_mm), heights_mm[run[-1]] + step_mm
        index = int(np.searchsorted(heights_mm, next_mm - slack_mm))
        if index == len(heights_mm) or heights_mm[index] > next_mm + slack_mm:
            return run
        run.append(index)


def _without_seams(whole: Pass) -> tuple[Pass, list[str]]:
    """Where an acquisition begins on the last slice of the one before, the later one counts."""
    chunks = _chunks(whole, _value_of(Mark.ACQUISITION))
    if len(chunks) < 2 or any(len(chunk) < 4 or chunk.repeats for chunk in chunks):
        return whole, []
    covered: dict[int, Slice] = {}
    for earlier, later in pairwise(chunks):
        low, high = later.heights_mm[[0, -1]] + (-SAME_POSITION_MM, SAME_POSITION_MM)
        inside = np.flatnonzero((earlier.heights_mm > low) & (earlier.heights_mm < high))
        if len(inside) > 1 or (len(inside) and inside[0] not in (0, len(earlier) - 1)):
            return whole, []
        covered |= {id(earlier.slices[i]): earlier.slices[i] for i in inside}
    trimmed = Pass((s for s in whole.slices if id(s) not in covered), whole.normal)
    if trimmed.repeats:
        return whole, []
    return trimmed, [f"{found} is covered by the next acquisition" for found in covered.values()]
