"""The passes that spare windows: fast mode's and focused mode's."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import starmap

import numpy as np
import torch

from monai_triton.core.geometry import voxel_ml
from monai_triton_server.engine.geometry.boxes import Box, bounding_box, crop, nested
from monai_triton_server.engine.geometry.prepare import PreparedImage
from monai_triton_server.engine.mask.decode import Decoder
from monai_triton_server.engine.observer import StageTimer
from monai_triton_server.engine.passes import ExactPass, NewDecoder
from monai_triton_server.engine.scores import Network
from monai_triton_server.engine.tiling.blend import BLANK, slab_fits
from monai_triton_server.engine.tiling.cells import blend_cells, in_cell_order
from monai_triton_server.engine.tiling.coarse_pass import coarse_tiles, reduced
from monai_triton_server.engine.tiling.fast import DoubtCounter, body_box, body_tiles
from monai_triton_server.engine.tiling.focus import Step, WindowChoice, reach
from monai_triton_server.engine.tiling.partition import BoxWindows, Cells, Partition, among
from monai_triton_server.engine.tiling.survey import Survey
from monai_triton_server.engine.tiling.windows import Start, Windows, run_windows
from monai_triton_server.plan.focus import Structure
from monai_triton_server.plan.plan import Part

# The share of all the windows that a look may cost, if its scores are of no further use: where a
# look that is never wasted would do as well, and where there is none.
_MOST_RISKED, _MOST_LOST = 0.08, 0.4
# Times all the windows: what focused mode may spend before it gives way to exact mode.
_MOST_SPENT = 1.5


class FasterPasses(ExactPass):
    """Adds the passes that fall back on exact mode's. `structures` are what the wanted labels depend on."""

    def __init__(
        self,
        part: Part,
        prepared: PreparedImage,
        network: Network,
        new: NewDecoder,
        structures: Sequence[Structure],
        timer: StageTimer,
    ) -> None:
        super().__init__(part, prepared, network, new, timer)
        self._structures = structures
        # How much of each filtered label the coarse pass saw where not all windows have run.
        self.unsettled_ml: dict[tuple[int, int], float] = {}

    @cached_property
    def _cells(self) -> Partition:
        return Partition(self._windows)

    @cached_property
    def _survey(self) -> Survey:
        assert self._part.focus
        far = reach(self._prepared.grid, self._prepared.scan_grid)
        threshold, device = self._part.focus.threshold, self._image.device
        return Survey(self._windows, self._cells, self._structures, threshold, far, device)

    @cached_property
    def _choice(self) -> WindowChoice:
        return WindowChoice(self._windows, self._cells, self._survey, self._structures)

    @cached_property
    def _body(self) -> Box | None:
        return body_box(self._image)

    def fast(self) -> Decoder | str:
        """Run one pass over the body. If its result cannot be trusted, return the reason."""
        if not self._body:
            return "found nothing"
        structures, tiles = self._structures, self._tiles(self._body)
        classes = [c for structure in structures for c in structure.classes]
        decoder, doubt = self._decoder(), DoubtCounter(classes or range(1, self._part.classes))

        def counted(start: Start, scores: torch.Tensor) -> tuple[Start, torch.Tensor]:
            doubt.add(crop(scores, tiles.in_window(start)))
            if structures:
                self._survey.add_coarse(tiles, start, scores)
            return start, scores

        self._in_slabs(starmap(counted, self._tile_results(self._image, tiles)), tiles, decoder)
        filtered = any(structure.largest_of for structure in structures)
        if reason := doubt.reason() or (self._choice.doubt() if filtered else None):
            self._timer.coarse_windows += len(tiles.starts)
        return reason or decoder

    def focused(self) -> Decoder:
        """Run the windows that the structures touch. An earlier fast pass serves as the coarse pass."""
        if not self._survey.has_coarse_pass:
            self._coarse_pass()
        return self._settled() or self.exact()

    def _settled(self) -> Decoder | None:
        """Settle all that is kept. Returns None if all the windows must run, or would cost less."""
        cache, everything = self._cache, self._windows.starts
        # Scores that the cache has no room for may have to be computed again, so limit the cost.
        most = self._timer.windows_done + _MOST_SPENT * cache.cost(everything)
        decoder, decoded = None, np.zeros(self._cells.shape, bool)
        while step := self._choice.next(self._cover):
            if self._surveyed(step):
                continue
            if step.is_cover:
                return None
            if step.windows or (step.cells[~decoded] > 0).any():
                if decoder is None or decoder.needs_slabs:  # which cannot be mended in places
                    del decoder
                    decoder, decoded = self._decoder(), np.zeros_like(decoded)
                needed = (step.cells > 0) & ~decoded
                cost, of_all = (
                    cache.cost(chosen := self._cells.over(needed)),
                    cache.cost(everything),
                )
                # Windows that run now may call for more, and then such a pass is lost.
                risky = step.windows and decoder.needs_slabs and cost > 2 * (of_all - cost)
                too_dear = self._timer.windows_done + cost > most
                if risky or too_dear or len(chosen) == len(everything):
                    return None
                decoded |= self._decode_some(decoder, needed, chosen, fresh=not decoded.any())
            if not step.windows:
                assert decoder
                return self._finished(decoder, decoded)
        return None

    def _surveyed(self, step: Step) -> bool:
        """Learn more without decoding, where that wastes little. Returns whether it did."""
        if step.for_rivals and self._full_scale_pass(step.windows):
            return True
        if step.is_cover:
            if possible := self._cache.has_room(step.windows) or self._is_cheap(step.windows):
                self._survey_only(step.windows, self._windows.starts)
            return possible
        # What the fuller half shows often spares some of the others.
        first = step.windows[: max(self._batch, math.ceil(len(step.windows) / 2))]
        if possible := bool(first) and self._cache.has_room(first):
            self._survey_only(first, step.windows)
        return possible

    def _finished(self, decoder: Decoder, decoded: Cells) -> Decoder:
        self._timer.windows_skipped += self._cache.never_run
        if any(structure.largest_of for structure in self._structures):
            ml, left_out = voxel_ml(self._prepared.grid.affine), self._survey.voxels_in(~decoded)
            for structure, voxels in zip(self._structures, left_out, strict=True):
                if structure.largest_of:
                    self.unsettled_ml[structure.largest_of] = voxels * ml
        return decoder

    def _cover(self) -> list[Start]:
        """Return windows that see the rest of the body, or of all that is not air if specks count."""
        box = self._body
        if not all(structure.largest_of for structure in self._structures):
            box = self._not_air
        return self._cells.cover(box, self._survey.ran) if box else []

    @cached_property
    def _not_air(self) -> Box | None:
        return bounding_box((self._image > self._image.amin()).any(0))

    def _is_cheap(self, starts: Collection[Start]) -> bool:
        return self._cache.cost(starts) <= _MOST_LOST * self._cache.cost(self._windows.starts)

    def _coarse_pass(self) -> None:
        """Survey the body at a smaller scale, if that is cheap enough to lose."""
        windows, cache = self._windows, self._cache
        if not self._body:
            return
        tiles = coarse_tiles(windows, len(self._image), self._body, self._part)
        # Where a look with exact mode's own windows would cost nothing extra, less is risked.
        organs = all(structure.is_organs for structure in self._structures)
        free = not organs and cache.has_room(self._cells.cover(self._body, ()))
        if self._cost(tiles) <= (_MOST_RISKED if free else _MOST_LOST) * cache.cost(windows.starts):
            self._survey_tiles(reduced(self._image, tiles.shape), tiles)

    def _full_scale_pass(self, cover: Collection[Start]) -> bool:
        """Survey the body in large tiles, if the network allows it and that costs less than the cover."""
        if not (self._part.stride and self._body) or self._survey.coarse_at_full_scale:
            return False
        tiles = self._tiles(self._body, share=0.5)  # which leaves memory for the windows' scores
        if cheaper := self._cost(tiles) < self._cache.cost(cover):
            self._survey_tiles(self._image, tiles)
        return cheaper

    def _tiles(self, body: Box, share: float = 1) -> Windows:
        windows = self._windows
        return body_tiles(windows.shape, len(self._image), body, self._part, windows.size, share)

    def _cost(self, tiles: Windows) -> float:
        return len(tiles.starts) * math.prod(tiles.size) / math.prod(self._windows.size)

    def _survey_tiles(self, image: torch.Tensor, tiles: Windows) -> None:
        self._timer.windows_to_come = self._cache.cost(self._windows.starts)
        for start, scores in self._tile_results(image, tiles):
            self._survey.add_coarse(tiles, start, scores)
            del scores  # so that the network's buffer is free before the next tile needs one
        self._timer.coarse_windows += len(tiles.starts)

    def _survey_only(self, starts: Collection[Start], foreseen: Collection[Start]) -> None:
        self._timer.windows_to_come = self._cache.cost(foreseen) - self._cache.cost(starts)
        for start, scores in self._cache.results(self._windows.only(set(starts)), keep=True):
            self._survey.add_window(start, scores)
            del scores

    def _decode_some(
        self, decoder: Decoder, needed: Cells, chosen: Collection[Start], *, fresh: bool
    ) -> Cells:
        """Blend the box around some cells, and return which cells have got exact mode's scores.

        The rest becomes background, if the decoder is `fresh`, and otherwise stays as it is.
        """
        assert self._part.focus
        box, chosen = self._cells.box_of(needed), frozenset(chosen)
        settled = self._cells.settled_by(chosen) & self._cells.within(box)
        blank = self._image.new_full((self._part.classes, 1, 1, 1), -BLANK)
        blank[: self._part.focus.threshold is None].fill_(BLANK)  # the background's own class
        windows, self._timer.windows_to_come = BoxWindows.of(self._windows, box), 0
        if fresh:
            decoder.narrow(box, blank.clone())
        in_slabs = fresh and (decoder.needs_slabs or slab_fits(windows, self._channels))
        ordered = windows if in_slabs else in_cell_order(windows)

        def results() -> Iterator[tuple[Start, torch.Tensor]]:
            starts = [windows.in_whole(start) for start in ordered.starts]
            some = replace(self._windows, starts=tuple(s for s in starts if s in chosen))
            ran = self._cache.results(some, keep=True)
            for own, start in zip(ordered.starts, starts, strict=True):
                scores = blank.expand(-1, *windows.size)
                if start in chosen:
                    self._survey.add_window(start, scores := next(ran)[1])
                yield own, scores
                del scores

        if in_slabs:
            self._in_slabs(results(), windows, decoder)
            return settled
        for cell, scores in blend_cells(results(), ordered, self._image.device):
            if settled[among(self._cells.edges, nested(box, cell))].all():
                decoder.add_box(nested(box, cell), scores)
        self._timer.lap("network")
        return settled

    def _tile_results(
        self, image: torch.Tensor, tiles: Windows
    ) -> Iterator[tuple[Start, torch.Tensor]]:
        self._timer.windows_planned += len(tiles.starts)
        return run_windows(image, tiles, self._network, 1 if self._part.stride else self._batch)
