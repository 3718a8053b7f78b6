"""A network compiled for this machine's device, with the portable file beside it."""

import copy
import os
import pkgutil
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from monai_triton.core.contract import format_shape
from monai_triton.core.digests import file_digest
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.engine.faults import cause_of, is_out_of_memory
from monai_triton_server.engine.scores import Network, came_from_half
from monai_triton_server.messages import explained
from monai_triton_server.plan.stored import Compiled, Export, NetworkFile
from monai_triton_server.runtimes import PORTABLE, machine, probes
from monai_triton_server.runtimes.aoti import loading
from monai_triton_server.runtimes.base import LoadedNetwork, LoadJob
from monai_triton_server.runtimes.export import Exporter, NetworkProbe

# What the level x86-64-v3 may use, by Linux's names. Server CPUs have had all of it since 2017.
_X86_64_V3 = frozenset(
    ("x86_64", "ssse3", "sse4_1", "sse4_2", "popcnt", "avx", "avx2", "fma", "f16c")
) | {"bmi1", "bmi2", "abm", "movbe"}


def channels_last_on_gpu(network: nn.Module) -> bool:
    """Store the 3-D convolutions' weights in a GPU's fastest layout, and for the CPU in the plain one.

    The compiled code trusts each result to have the layout that it had when it was traced. On the
    CPU, torch picks a kernel by the batch and the threads, and only the plain layout is kept by all.
    """
    layout = torch.channels_last_3d if torch.cuda.is_available() else torch.contiguous_format
    layers = [m for m in network.modules() if isinstance(m, nn.Conv3d | nn.ConvTranspose3d)]
    changed = [layer for layer in layers if not layer.weight.is_contiguous(memory_format=layout)]
    for layer in changed:
        layer.weight.data = layer.weight.contiguous(memory_format=layout)
    return bool(changed)


@dataclass(frozen=True)
class AotiExporter(Exporter):
    """Compiles for the GPU if there is one, for one size of input and for any batch."""

    half: bool = False
    portable_file: NetworkFile | None = None
    rewrites = (channels_last_on_gpu,)

    @classmethod
    def check_tools(cls) -> None:
        """Refuse a machine that cannot compile."""
        if not shutil.which(compiler := os.environ.get("CXX", "g++")):
            raise MonaiTritonError(
                f"--runtime aoti needs a C++ compiler, and {compiler} was not found. Install one "
                "(apt install g++), or name one in CXX. Serving the model needs none."
            )
        if torch.cuda.is_available():
            from torch.utils.cpp_extension import CUDA_HOME

            if not CUDA_HOME:
                raise MonaiTritonError(
                    "to compile for a GPU, --runtime aoti needs the CUDA toolkit. Install it, or "
                    "name its folder in CUDA_HOME. Serving the model does not need it."
                )

    @property
    def device(self) -> torch.device:
        """The first GPU, or else the CPU."""
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

    def export(self, original: nn.Module, file: Path) -> tuple[Export, Network]:
        """Write the portable file, which decides on half precision, and then the package."""
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in original.modules()):
            raise MonaiTritonError(
                "--runtime aoti cannot compile weights that are TorchScript already: give the "
                "network's class and its state dictionary, or leave the option out"
            )
        portable_file, half_on_gpu = self._write_portable(original, file.with_name(PORTABLE.file))
        half = half_on_gpu and self.device.type == "cuda"
        decided = replace(self, half=half, portable_file=portable_file)
        record, network = Exporter.export(decided, original, file)
        found = {"half_on_gpu": half_on_gpu, "compiled": loading.read_record(file)}
        return record.model_copy(update=found), network

    def _write_portable(self, original: nn.Module, file: Path) -> tuple[NetworkFile | None, bool]:
        """Return the file's record, if it can be written, and whether it takes half precision."""
        exporter: Exporter = pkgutil.resolve_name(PORTABLE.exporter)(
            PORTABLE, self.plan, self.shape, self.config, self.say, self.trained_in_half
        )
        try:
            record, _ = exporter.export(original, file)
        except Exception as error:  # a later torch may have no TorchScript at all
            file.unlink(missing_ok=True)
            self.say(
                f"Note: no {file.name} can be written ({cause_of(error)}). So the model runs in "
                "float32, and only with this torch and on this kind of device."
            )
            return None, False  # half precision would have nothing to fall back on
        return NetworkFile(name=file.name, sha256=file_digest(file)), record.half_on_gpu

    def write(self, network: nn.Module, file: Path, probe: NetworkProbe) -> bool:
        """Write the package, with the record of what it needs."""
        one = probes.noise(1, *self.shape)
        expected = network(one.clone())
        instruction_sets, options = _cpu_target()
        record = Compiled(
            torch=machine.torch_release(),
            instruction_sets=tuple(sorted(instruction_sets)),
            gpu_capability=loading.capability_of(self.device),
            half=self.half,
            shape=self.shape,
            most_batch=max(self.config.max_batch_size, 2),
            sample_scores=tuple(probes.sample_of(expected).tolist()),
            portable_file=self.portable_file,
        )
        self.say(
            f"Compiling for {machine.device_name(record.gpu_capability)} and for inputs of "
            f"{format_shape(self.shape[1:])}, which takes a minute or more..."
        )
        with explained("AOTInductor cannot compile the network"):
            _compile(_Served(network, self.half).to(self.device), record, options, file)
        self._check_batches(self.load(file)[0], one, expected)
        return self.half

    def _check_batches(self, loaded: Network, one: torch.Tensor, expected: torch.Tensor) -> None:
        """Try the shortest batch, and a GPU's longest. `export` tries two, as it was traced with."""
        longest = self.plan.networks[0].gpu_batch if self.device.type == "cuda" else 1
        for count in sorted({1, longest}):
            try:
                scores = loaded(torch.cat([one] * count))
            except RuntimeError as error:
                if count > 1 and is_out_of_memory(error):  # then no request runs so many either
                    return
                raise MonaiTritonError(f"the compiled network fails: {cause_of(error)}") from error
            tolerance = probes.tolerance_on(self.device)
            if not all(probes.agree(own, expected, tolerance) for own in scores.split(1)):
                raise MonaiTritonError("the compiled network does not give the original's scores")
            if self.half and not came_from_half(scores):
                raise MonaiTritonError("the compiled network's scores do not show their precision")

    def check(self, file: Path) -> None:
        """Refuse a package that has lost its portable file."""
        portable = loading.read_record(file).portable_file
        if portable and not file.with_name(portable.name).exists():
            raise MonaiTritonError(f"{portable.name} is missing")

    def open(self, job: LoadJob) -> LoadedNetwork:
        """Load the compiled code alone: no proof may pass by the portable file in its place."""
        return loading.CompiledNetwork(job)


class _Served(nn.Module):
    """Takes and gives contiguous float32, as the config says, in whatever precision it computes."""

    def __init__(self, network: nn.Module, half: bool) -> None:
        super().__init__()
        self.precision = torch.float16 if half else torch.float32
        self.network = copy.deepcopy(network).to(self.precision)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # A copy, since a network may write into its input, which is Triton's.
        scores: torch.Tensor = self.network(x.to(self.precision, copy=True))
        return scores.float().contiguous()


def _cpu_target() -> tuple[frozenset[str], dict[str, object]]:
    """Return the instruction sets that the code will need, and Inductor's options for those.

    By default it uses all that this CPU has. The convolutions, which take the time, are torch's
    own, and choose their instructions where they run. So a common level costs little.
    """
    from torch._inductor import config

    here = frozenset(machine.instruction_sets())
    if not (here >= _X86_64_V3 and hasattr(config.cpp, "march")):  # torch 2.10 has no such option
        return here, {}
    return _X86_64_V3, {"cpp.march": "x86-64-v3", "cpp.simdlen": 256, "cpp.vec_isa_ok": True}


def _compile(served: nn.Module, record: Compiled, options: dict[str, object], file: Path) -> None:
    from torch._inductor import aoti_compile_and_package
    from torch._inductor.utils import fresh_cache

    example = probes.noise(2, *record.shape).to("cuda:0" if record.gpu_capability else "cpu")
    batch = torch.export.Dim("batch", min=1, max=record.most_batch)
    program = torch.export.export(served.eval(), (example,), dynamic_shapes=({0: batch},))
    options = options | {
        "aot_inductor.metadata": {loading.RECORD_KEY: record.model_dump_json()},
        "aot_inductor.precompile_headers": False,  # they would serve only this once
        "compile_threads": 1,  # or a pool of processes would outlive the compiling
        "cpp.dynamic_threads": True,  # or the code would keep this machine's number of threads
        # Fused kernels would not round to half, and a report tells the precision by that rounding.
        "emulate_precision_casts": record.half,
    }
    with fresh_cache():  # or a copy of the weights would stay in /tmp
        aoti_compile_and_package(program, package_path=str(file), inductor_configs=options)
