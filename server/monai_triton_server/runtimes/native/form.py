"""Run a portable network in its native form, once that has agreed with it on this machine."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from monai_triton_server.engine.faults import cause_of, is_out_of_memory
from monai_triton_server.runtimes import probes
from monai_triton_server.runtimes.native.graph import Node, NoNativeFormError, needed_for
from monai_triton_server.runtimes.native.library import kernels
from monai_triton_server.runtimes.native.program import Program
from monai_triton_server.runtimes.native.tracing import trace

_SHAPES_KEPT = 8
_CHECKED_SIDE = 32


class NativeForm:
    """`portable` takes a batch of windows and a fold. `log` is told once what becomes of that."""

    def __init__(
        self, portable: Callable[[torch.Tensor, int], torch.Tensor], log: Callable[[str], None]
    ) -> None:
        self._portable, self._log = portable, functools.cache(log)
        self._programs: dict[tuple[int, ...], dict[int, Program | None]] = {}  # by shape and fold
        self._agrees: dict[int, bool] = {}  # by fold
        self._memory = torch.empty(0, dtype=torch.uint8)

    def scores(
        self, batch: torch.Tensor, folds: Sequence[int], room: torch.Tensor | None
    ) -> torch.Tensor | None:
        """Return each window's scores by its fold, or None if the portable form must run."""
        found = [self._program(tuple(batch.shape[1:]), fold) for fold in folds]
        programs = [program for program in found if program]
        if len(programs) < len(batch) or len({each.output_shape for each in programs}) != 1:
            return None
        shape = (len(batch), *programs[0].output_shape)
        if room is None or len(room) < math.prod(shape):
            room = torch.empty(math.prod(shape))
        scores = room[: math.prod(shape)].view(shape)
        for program, window, own in zip(programs, batch.contiguous(), scores, strict=True):
            self._run(program, window, own)
        return scores

    def rest(self) -> None:
        """Free the working memory. It is kept between calls, since new pages are slow to come."""
        self._memory = torch.empty(0, dtype=torch.uint8)

    def _run(self, program: Program, window: torch.Tensor, scores: torch.Tensor) -> None:
        if len(self._memory) < program.memory_bytes:
            self.rest()
            self._memory = torch.empty(program.memory_bytes, dtype=torch.uint8)
        program.run(window, scores, self._memory)

    def _program(self, shape: tuple[int, ...], fold: int) -> Program | None:
        self._programs[shape] = programs = self._programs.pop(shape, {})  # the newest comes last
        if fold not in programs:
            try:
                programs[fold] = self._checked_program(shape, fold)
                self._log(f"the native form runs, with {kernels().instructions}")
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                programs[fold] = None
                self._log(f"the portable form runs, and not the native one: {cause_of(error)}")
        if len(self._programs) > _SHAPES_KEPT:
            del self._programs[next(iter(self._programs))]
        return programs[fold]

    def _checked_program(self, shape: Sequence[int], fold: int) -> Program:
        def network(batch: torch.Tensor) -> torch.Tensor:
            return self._portable(batch, fold)

        def compiled(output: Node) -> Program:
            return Program(output, kernels(), torch.get_num_threads())

        program = compiled(output := trace(network, shape))
        if fold not in self._agrees:
            try:
                small = compiled(trace(network, checked := _small_shape(output)))
            except NoNativeFormError:  # a traced network may take only one size
                small, checked = program, shape
            sample, scores = probes.noise(1, *checked), torch.empty(1, *small.output_shape)
            self._run(small, sample, scores)
            self._agrees[fold] = probes.agree(scores, network(sample))
        if not self._agrees[fold]:
            raise NoNativeFormError("its scores differ from the portable form's on this machine")
        return program


def _small_shape(output: Node) -> Sequence[int]:
    """Return a cheap input that leaves the deepest layer enough voxels for a well-behaved norm."""
    window, *_ = nodes = needed_for(output)
    strides = [
        side // min(node.size[axis] for node in nodes) for axis, side in enumerate(window.size)
    ]
    sides = (stride * max(2, _CHECKED_SIDE // stride) for stride in strides)
    return (window.channels, *map(min, sides, window.size))
