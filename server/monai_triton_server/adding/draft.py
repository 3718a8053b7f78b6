"""A source as it will be stored: its description, its weights and its exported network."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from monai_triton.core.digests import file_digest, sha256
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.report import AS_STORED
from monai_triton_server.adding.options import AddOptions
from monai_triton_server.engine.classify import Classifier
from monai_triton_server.engine.scores import Network
from monai_triton_server.messages import Say, explained
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.plan import Plan
from monai_triton_server.plan.steps import axis_order
from monai_triton_server.plan.stored import Export, NetworkFile, StoredStage, Weights
from monai_triton_server.repository import configs
from monai_triton_server.runtimes import RUNTIMES, probes
from monai_triton_server.runtimes.base import Runtime
from monai_triton_server.runtimes.export import Exporter
from monai_triton_server.sources.base import Source, TrainedModel


@dataclass(frozen=True)
class ExportedNetwork:
    """An exported network: its file, its record, and its folds as loaded from that file."""

    file: Path
    record: Export
    networks: Sequence[Network]


@dataclass(frozen=True)
class DraftStage:
    """An earlier stage, as far as the later model's draft needs to know it."""

    stored: StoredStage
    weights: Weights


class Draft:
    """A source with its earlier `stages`. Scans are turned to `order`, unless that is None."""

    def __init__(
        self,
        source: Source,
        network_name: str,
        stages: Sequence[DraftStage],
        order: str | None,
        options: AddOptions,
        say: Say,
    ) -> None:
        self.source, self._stages, self._options, self._say = source, stages, options, say
        # The order to which we turn scans, a step that the makers' code does not have.
        self.reordering = None if order == AS_STORED else order
        spec, self._typical = source.describe(
            network_name, options.keep_largest, self.reordering, say
        )
        self.runtime = RUNTIMES[options.runtime]
        names = dict(zip(("input", "output"), self.runtime.tensor_names or (), strict=False))
        self.spec = spec.model_copy(
            update={
                "as_stored": spec.as_stored or (order == AS_STORED and not axis_order(spec)),
                "network": spec.network.model_copy(update=names),
                "stages": tuple(stage.stored for stage in stages),
            }
        )

    @cached_property
    def plan(self) -> Plan:
        """The plan, as far as it is known before the export."""
        return compile_plan(self.spec)

    @cached_property
    def exporter(self) -> Exporter:
        """The exporter of the source's own network, which has that network's config."""
        plan, runtime, shape, recipe = self.plan, self.runtime, self._typical, self.source.recipe
        if runtime.is_compiled:
            fixed = recipe.network_shape
            shape = (shape[0], *fixed) if fixed else _only_input(plan, shape, self._options.runtime)
        if len(plan.networks) > 1 and not runtime.has_folds:
            raise MonaiTritonError(
                f"an ensemble cannot be served with --runtime {self._options.runtime}, nor can "
                "several folds or parts"
            )
        config = configs.network_config(
            plan, runtime, shape, recipe.network_shape, recipe.network_batch
        )
        return exporter_of(runtime)(runtime, plan, shape, config, self._say)

    @cached_property
    def trained(self) -> TrainedModel:
        """The source's networks with their weights, which may take a download."""
        trained = self.source.load(self._options.weights, self._options.weights_key)
        for key in dict.fromkeys(trained.keys):
            self._say(f"Taking the weights under {key}.")
        for change in trained.changes:
            self._say(f"Note: {change}.")
        return trained

    @cached_property
    def digests(self) -> dict[Path, str]:
        """The sha256 of each of the source's own weights files."""
        return {file: file_digest(file) for file in self.trained.files}

    @cached_property
    def weights(self) -> Weights:
        """The weights' record. Several files and stages get the digest of their digests, in order."""
        earlier, given = [stage.weights for stage in self._stages], self._options.weights
        digests = [self.digests[file] for file in self.trained.files]
        digests += [str(weights.sha256) for weights in earlier]
        return Weights(
            source=f"{self.source.name} with {given.name}" if given else self.source.name,
            sha256=sha256("".join(digests).encode()) if digests[1:] else digests[0],
            demo=(self.source.recipe.demo and not given) or any(own.demo for own in earlier),
        )

    def export(self, folder: Path) -> ExportedNetwork:
        """Write the source's own network into a new folder. Its record lists no stage yet."""
        folder.mkdir()
        trained, file = self.trained, folder / self.runtime.file
        exporter = replace(self.exporter, trained_in_half=trained.trained_in_half)
        export, networks = exporter.export_folds(trained.networks, file)
        record = NetworkFile(name=file.name, sha256=file_digest(file))
        export = export.model_copy(update={"weights": self.weights, "network_file": record})
        return ExportedNetwork(file, export, networks)


def exporter_of(runtime: Runtime) -> type[Exporter]:
    """Return the class that exports to a runtime."""
    exporter: type[Exporter] = pkgutil.resolve_name(runtime.exporter)
    return exporter


def _only_input(plan: Plan, typical: tuple[int, ...], runtime: str) -> tuple[int, ...]:
    """Return the shape to compile a network for: its window's, or what a classifier's steps give."""
    if plan.task == "classification":
        image = probes.noise(len(plan.input.channels), *typical[1:])
        with explained(f"the transforms cannot run on an image of {typical[1:]}"):
            return tuple(Classifier(plan, image.device).prepare(image, np.eye(4)).shape)
    if not (window := plan.parts[0].tiling.network_window):
        raise MonaiTritonError(
            f"--runtime {runtime} compiles a network for one size of input, and this model has "
            "no windows of a fixed size"
        )
    return (typical[0], *window)
