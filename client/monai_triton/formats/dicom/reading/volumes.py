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
from monai_triton.formats.dicom.slices import Slice, SliceTag

_MAX_STRAYS = 2
_MAX_PLANES = 64
_MAX_UNTAGGED_PASSES = 16
_APART_STEPS = 10  # a gap of more steps parts two acquisitions; a shorter one is lost slices
# These change from slice to slice within a volume too, so they count for no more than numbering.
_CLOCKS = (SliceTag.TRIGGER, SliceTag.TIME)
_TAGS = tuple(tag for tag in SliceTag if tag not in _CLOCKS)


@dataclass
class Volume:
    """The slices of one scan, in no particular order."""

    slices: list[Slice]
    label: str = ""  # the tag's value that tells it from the series' other volumes
    passed_over: list[str] = field(default_factory=list)
    problem: ScanError | None = None  # why it cannot be read


def split(slices: Sequence[Slice], modality: str) -> list[Volume]:
    """Return a series' volumes. A slice's copy stays with it, to be compared when it is read."""
    copies = defaultdict(list)
    for image in slices:
        same = (image.uid, image.frame, image.number, image.position, *image.tags.items())
        copies[same].append(image)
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
        volume.slices = [copy for image in volume.slices for copy in originals[id(image)]]
    return volumes


def _by_plane(slices: list[Slice], modality: str) -> Iterator[Volume]:
    planes: list[list[Slice]] = []
    for image in slices:
        if plane := next((p for p in planes[:_MAX_PLANES] if p[0].parallel_to(image)), None):
            plane.append(image)
        else:
            planes.append([image])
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
            volume.passed_over += [f"{image} lies in another plane" for image in strays]
            yield volume


def _within_plane(whole: Pass, modality: str) -> list[Volume]:
    whole, notes = _without_seams(whole)
    parts, tag = _parts(whole, modality) if len(whole.distinct) > 1 else ([], None)
    kept = [part for part in parts if len(part.distinct) > 1]
    lone = [image for part in parts if len(part.distinct) == 1 for image in part.slices]
    notes += [f"{image} belongs to no pass" for image in lone]
    volumes = [] if kept else [Volume(whole.slices)]
    for part, label in zip(kept, _labels(kept, tag), strict=True):
        for volume in _within_plane(part, modality):
            volume.label = ", ".join(filter(None, [label, volume.label]))
            volumes.append(volume)
    for volume in volumes:
        volume.passed_over += notes
    return volumes


def _labels(parts: list[Pass], tag: SliceTag | None) -> list[str]:
    values = [{image.tags.get(tag) for image in part.slices} for part in parts if tag]
    if not tag or len(parts) < 2 or any(len(v) > 1 or None in v for v in values):
        return [""] * len(parts)
    words = [(f"{v:g}" if isinstance(v, float) else str(v)).split("\\") for (v,) in values]
    common = set(words[0]).intersection(*words)
    return [tag.value.format(" ".join(w for w in value if w not in common)) for value in words]


def _parts(whole: Pass, modality: str) -> tuple[list[Pass], SliceTag | None]:
    """Return the passes and the tag that parts them, or no passes if nothing parts the slices."""
    regular = whole.even and not whole.repeats
    thickness_mm = whole.slices[0].thickness_mm
    # MR acquires the odd and the even slices of one volume in turn, and they may overlap a little.
    in_turns = modality == "MR"
    tiles = regular and whole.step_mm >= (0.7 if in_turns else 0.9) * (thickness_mm or 0)
    ignored = (SliceTag.ACQUISITION, SliceTag.INSTANCE) if tiles and in_turns else ()
    by_tag = [
        (_chains(chunks), tag)
        for tag in _TAGS
        if tag not in ignored
        and 1 < len(chunks := _chunks(whole, _value_of(tag))) <= (len(whole) + 1) / 2
    ]
    by_tag = [(parts, tag) for parts, tag in by_tag if not _joins_slabs(parts)]
    for parts, tag in by_tag:
        if _are_even(parts, 2 if whole.repeats else 3):
            return parts, tag
    for parts, tag in by_tag:
        if not tiles and _are_mingled(parts, whole):
            return parts, tag
    by_clock = (_chains(_chunks(whole, _value_of(tag))) for tag in _CLOCKS)
    untagged = () if tiles and thickness_mm else _without_tags(whole)
    for parts in () if tiles and in_turns else chain(by_clock, untagged):
        if _are_even(parts, 3) and _overlap(parts) and not _joins_slabs(parts):
            return parts, None
    return [], None


def _value_of(tag: SliceTag) -> Callable[[Slice], object]:
    return lambda image: image.tags.get(tag)


def _chunks(whole: Pass, value_of: Callable[[Slice], Any]) -> list[Pass]:
    """Group the slices by a value, in the order of the values."""
    groups = defaultdict(list)
    for image in whole.slices:
        groups[value_of(image)].append(image)
    if len(groups) == 1:
        return [whole]
    values = sorted(groups, key=lambda value: (type(value).__name__, value))
    return [Pass(groups[value], whole.normal) for value in values]


def _chains(chunks: list[Pass]) -> list[Pass]:
    """Join chunks that follow each other in one direction into one pass."""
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
    return [Pass((s for c in linked for s in c.slices), chunks[0].normal) for linked in chains]


def _are_even(parts: list[Pass], least: int) -> bool:
    return len(parts) > 1 and all(part.even and len(part.distinct) >= least for part in parts)


def _overlap(parts: list[Pass]) -> bool:
    """Return whether each part shares more than a seam with the longest."""
    low, high = max(parts, key=len).heights_mm[[0, -1]]
    return all(
        min(high, part.heights_mm[-1]) - max(low, part.heights_mm[0]) > 1.01 * part.step_mm
        for part in parts
    )


def _joins_slabs(parts: list[Pass]) -> bool:
    """Return whether a part joins one slab's last time point to the next one's first (cine CT)."""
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
    """Return whether uneven parts, such as a phase that lacks a slice, lie among each other."""
    lone = sum(len(part) for part in parts if len(part.distinct) == 1)
    if len(parts) < 2 or lone > min(_MAX_STRAYS, len(whole) - 3):
        return False
    part_of = {id(image): index for index, part in enumerate(parts) for image in part.slices}
    changes = [part_of[id(a)] != part_of[id(b)] for a, b in pairwise(whole.slices)]
    shared = (whole.steps_mm[changes] < SAME_POSITION_MM).any()
    longest = max(parts, key=len)
    low, high = longest.heights_mm[[0, -1]]
    within = (whole.heights_mm >= low) & (whole.heights_mm <= high)
    intruders = np.count_nonzero(within) > len(longest)
    return bool(shared or sum(changes) > 2 * len(parts) or (longest.even and intruders))


def _without_tags(whole: Pass) -> Iterator[list[Pass]]:
    """Yield ways to part slices that no tag tells apart."""
    yield _by_numbering(whole)
    if whole.repeats:
        yield _by_turn_at_each_position(whole)
        return
    across, down = np.reshape(whole.slices[0].orientation, (2, 3))
    yield _chunks(whole, lambda s: (round(s.position @ across), round(s.position @ down)))
    if len({image.number for image in whole.slices}) > 2:  # each pass may be numbered from 1
        counters: dict[int | None, Iterator[int]] = defaultdict(count)
        yield _chunks(whole, lambda image: next(counters[image.number]))
    if not whole.even:
        yield _by_steps(whole)


def _by_numbering(whole: Pass) -> list[Pass]:
    """Go through the slices by their numbers, and end a pass wherever the step changes."""
    if len({image.number for image in whole.slices} - {None}) < len(whole):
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
    """Make a pass of the first image at each position, then the second, if numbered in order."""
    turns = defaultdict(list)
    for start, stop in pairwise([*whole.distinct, len(whole)]):
        here = whole.slices[start:stop]
        if len({image.number for image in here} - {None}) < len(here):
            return []
        for turn, image in enumerate(sorted(here, key=lambda s: s.number or 0)):
            turns[turn].append(image)
    strides = {(b.number or 0) - (a.number or 0) for t in turns.values() for a, b in pairwise(t)}
    if len({abs(stride) for stride in strides}) != 1:
        return []
    return [Pass(slices, whole.normal) for slices in turns.values()]


def _by_steps(whole: Pass) -> list[Pass]:
    """Take out the longest evenly spaced run from the lowest slice, until no slice is left."""
    parts: list[Pass] = []
    rest = whole
    while len(rest) > 2 and len(parts) < _MAX_UNTAGGED_PASSES:
        seconds = range(1, min(len(rest), _MAX_UNTAGGED_PASSES + 1))
        taken = max((set(_run(rest, second)) for second in seconds), key=len)
        part = Pass((s for i, s in enumerate(rest.slices) if i in taken), whole.normal)
        thickness_mm, *others = {image.thickness_mm for image in part.slices}
        if others or part.step_mm > GAP_FACTOR * (thickness_mm or np.inf):
            return []  # such a run is made of what is left of one pass
        parts.append(part)
        if len(part) == len(rest):
            return parts
        rest = Pass((s for i, s in enumerate(rest.slices) if i not in taken), whole.normal)
    return []


def _run(whole: Pass, second: int) -> list[int]:
    """Return the evenly spaced slices that begin with the first and the one at index `second`."""
    heights_mm, run = whole.heights_mm, [0, second]
    while True:
        step_mm = (heights_mm[run[-1]] - heights_mm[0]) / (len(run) - 1)
        slack_mm, next_mm = min(JITTER_MM, 0.2 * step_mm), heights_mm[run[-1]] + step_mm
        index = int(np.searchsorted(heights_mm, next_mm - slack_mm))
        if index == len(heights_mm) or heights_mm[index] > next_mm + slack_mm:
            return run
        run.append(index)


def _without_seams(whole: Pass) -> tuple[Pass, list[str]]:
    """Drop an acquisition's last slice where the next begins on it, and return a note for each."""
    chunks = _chunks(whole, _value_of(SliceTag.ACQUISITION))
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
    return trimmed, [f"{image} is covered by the next acquisition" for image in covered.values()]
