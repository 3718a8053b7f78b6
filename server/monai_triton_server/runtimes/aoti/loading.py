"""Run a compiled package, or else the portable file beside it."""

import functools
import json
import pkgutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from monai_triton.core.digests import file_digest
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.engine.faults import cause_of, is_out_of_memory
from monai_triton_server.plan.stored import Compiled
from monai_triton_server.runtimes import PORTABLE, machine, probes
from monai_triton_server.runtimes.base import LoadedNetwork, LoadJob

RECORD_KEY = "monai_triton"  # in the package's metadata


def read_record(file: Path) -> Compiled:
    """Read what a package was compiled for, without loading its code."""
    with zipfile.ZipFile(file) as package:
        for name in (name for name in package.namelist() if name.endswith("metadata.json")):
            if record := json.loads(package.read(name)).get(RECORD_KEY):
                return Compiled.model_validate_json(record)
    raise MonaiTritonError("`add` did not write it, so it does not say what it was compiled for")


def capability_of(device: torch.device) -> float | None:
    """Return a GPU's compute capability, or None for the CPU."""
    if device.type != "cuda":
        return None
    return float("{}.{}".format(*torch.cuda.get_device_capability(device)))


class CompiledNetwork(LoadedNetwork):
    """The compiled code alone. It checks nothing by itself, and would crash where this raises."""

    form = "aoti"

    def __init__(self, job: LoadJob) -> None:
        self._record, self._input = read_record(job.file), job.inputs[0]
        if why := machine.misfit(self._record, capability_of(job.device)):
            raise MonaiTritonError(why)
        # The loader that Triton's backend uses. `aoti_load_package` would look for a compiler.
        index = -1 if job.device.index is None else job.device.index
        self._package = torch._C._aoti.AOTIModelPackageLoader(
            str(job.file), "model", False, 1, index
        )

    def __call__(
        self, inputs: Mapping[str, torch.Tensor], room: torch.Tensor | None = None
    ) -> Sequence[torch.Tensor]:
        """Run the network, on a batch of any length."""
        batch, record = inputs[self._input], self._record
        if (tuple(batch.shape[1:]), batch.dtype) != (record.shape, torch.float32):
            raise RuntimeError(f"it was compiled for float32 inputs of size {record.shape} alone")
        pieces = batch.contiguous().split(record.most_batch)
        scores = [self._package.run([piece])[0] for piece in pieces]
        return scores if len(scores) == 1 else [torch.cat(scores)]


class AotiNetwork(LoadedNetwork):
    """The compiled code, where it can run and gives the portable file's scores; else that file."""

    def __init__(self, job: LoadJob) -> None:
        self._job, self._record = job, read_record(job.file)
        self._compiled: CompiledNetwork | None = None
        self._portable: LoadedNetwork | None = None
        try:
            self._compiled = self._checked(CompiledNetwork(job))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            why = f"{job.file.name} cannot be used: {cause_of(error)}"
            if not self._has_portable:
                raise MonaiTritonError(f"{why}. {machine.COMPILE_AGAIN}") from error
            job.log(f"{why}. {PORTABLE.file} runs in its place. {machine.COMPILE_AGAIN}")
        self.form = (self._compiled or self._fallback()).form

    def __call__(
        self, inputs: Mapping[str, torch.Tensor], room: torch.Tensor | None = None
    ) -> Sequence[torch.Tensor]:
        """Run the network. If half precision overflows, the portable file has float32 too."""
        if self._compiled:
            scores = self._compiled(inputs)
            if not (self._record.half and self._has_portable) or scores[0].sum().isfinite():
                self.form = self._compiled.form
                return scores
        scores = self._fallback()(inputs, room)
        self.form = self._fallback().form
        return scores

    def rest(self) -> None:
        """Free the portable network's working memory."""
        if self._portable:
            self._portable.rest()

    @functools.cached_property
    def _has_portable(self) -> bool:
        """Whether the file that was written with the package is there. Any other has other weights."""
        file, recorded = self._job.file.with_name(PORTABLE.file), self._record.portable_file
        return bool(recorded and file.is_file() and file_digest(file) == recorded.sha256)

    def _fallback(self) -> LoadedNetwork:
        self._portable = self._portable or _load_portable(self._job)
        return self._portable

    @torch.inference_mode()
    def _checked(self, compiled: CompiledNetwork) -> CompiledNetwork:
        record, job = self._record, self._job
        inputs = {job.inputs[0]: probes.noise(1, *record.shape).to(job.device)}
        scores = compiled(inputs)[0]
        if self._has_portable:
            expected = _load_portable(replace(job, log=lambda _: None))(inputs)[0]
            right = probes.agree_at_load(scores, expected, record)
        else:
            right = probes.gives_recorded_scores(scores, record)
        if not right:
            raise MonaiTritonError("it gives wrong scores on this machine")
        return compiled


def _load_portable(job: LoadJob) -> LoadedNetwork:
    own = replace(job, file=job.file.with_name(PORTABLE.file), parameters=PORTABLE.parameters)
    network: LoadedNetwork = pkgutil.resolve_name(PORTABLE.loader)(own)
    return network
