"""The compiled kernels, and their structures as ctypes sees them. `kernels/` explains each field."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import Structure, c_long, c_void_p
from typing import Any, ClassVar

import torch

from monai_triton_server.runtimes.native import compiling
from monai_triton_server.runtimes.native.graph import NoNativeFormError

_Triple = c_long * 3


class KernelLayer(Structure):
    """`Layer`, the start of each kernel's job."""

    _fields_: ClassVar[Sequence[tuple[str, Any]]] = (
        ("next_item", c_long),
        ("next_thread", c_long),
        ("scratch", c_void_p),
        ("scratch_each", c_long),
        ("sources", c_void_p),
        ("source_count", c_long),
        ("source_size", _Triple),
        ("target", c_void_p),
        ("target_channels", c_long),
        ("target_size", _Triple),
        ("box", _Triple),
        ("blocks_each", c_long),
        ("finish", c_void_p),
        ("finish_mish", c_long),
        ("added", c_void_p),
        ("moments", c_void_p),
        ("planes", c_void_p),
        ("plane_steps", _Triple),
        ("past_cache", c_long),
    )


class WinogradJob(KernelLayer):
    """The job of the kernel `winograd`."""

    kernel = "winograd"
    _fields_ = (("deep", c_long), ("wide", c_long), ("weights", c_void_p))


class DirectJob(KernelLayer):
    """The job of the kernel `direct`."""

    kernel = "direct"
    _fields_ = (
        ("planar", c_long),
        ("stride", _Triple),
        ("spread", _Triple),
        ("padding", _Triple),
        ("read_size", _Triple),
        ("weights", c_void_p),
        ("taps", c_void_p),
        ("tap_count", c_long),
        ("phases", c_void_p),
        ("phase_count", c_long),
        ("starts", c_void_p),
        ("places", c_void_p),
        ("row_count", c_long),
    )


class ResampleJob(KernelLayer):
    """The job of the kernel `resample`."""

    kernel = "resample"
    _fields_ = (("mixes", c_void_p * 3),)


KernelJob = WinogradJob | DirectJob | ResampleJob


class Kernels:
    """The kernels for one instruction set, as torch names it."""

    def __init__(self, instructions: str) -> None:
        if instructions not in compiling.INSTRUCTION_SETS:
            raise NoNativeFormError("this processor has neither AVX2 nor AVX-512")
        self.instructions = instructions
        try:
            self._library = ctypes.CDLL(str(compiling.library_file(instructions)))
            # On torch's own threads: a second pool would compete with their waiting.
            self._parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        except (OSError, AttributeError) as error:
            raise NoNativeFormError(
                f"its kernels cannot be loaded, which installing monai-triton again may mend: {error}"
            ) from error
        self.lanes, self.rows, self.panel = (
            c_long.in_dll(self._library, name).value for name in ("lanes", "rows", "panel")
        )

    def scratch_vectors(self, job: KernelJob) -> int:
        """Return how much scratch each thread needs for the job."""
        measure = getattr(self._library, f"{job.kernel}_scratch")
        measure.restype = c_long
        return int(measure(ctypes.byref(job)))

    def run(self, job: KernelJob, threads: int) -> None:
        """Do the job with at most so many threads."""
        job.next_item = job.next_thread = 0
        self._parallel(getattr(self._library, job.kernel), ctypes.byref(job), threads, 0)


@functools.cache
def kernels() -> Kernels:
    """Return the kernels for this processor."""
    return Kernels(torch.backends.cpu.get_cpu_capability())
