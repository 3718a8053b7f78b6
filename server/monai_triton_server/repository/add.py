"""`add`: one bundle becomes a pipeline model and the network model that it calls."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from monai_triton.errors import MonaiTritonError
from monai_triton.formats import read_scan
from monai_triton_server.pipeline.classify import Classifier
from monai_triton_server.pipeline.segment import Segmenter
from monai_triton_server.pipeline.spec import Export, PipelineSpec, Weights
from monai_triton_server.repository import configs, layout, proof
from monai_triton_server.repository.bundle import Bundle
from monai_triton_server.repository.describe import describe
from monai_triton_server.repository.download import digest
from monai_triton_server.repository.export import export_network
from monai_triton_server.repository.file_endpoint import file_endpoint_configs
from monai_triton_server.repository.sources import Source, find_source, is_weights_file
from monai_triton_server.repository.stock import StockBundle
from monai_triton_server.repository.store import Model, current_config, store

MODEL_PY = '''"""Triton's entry point. What the model does is stated in its config and its pipeline.json."""

from monai_triton_server.backend.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''

Say = Callable[[str], None]


@dataclass(frozen=True)
class Options:
    name: str | None = None
    network_name: str | None = None
    weights: Path | None = None
    keep_largest: bool = False
    input_type: str = "fp32"
    runtime: str = "torchscript"
    axis_order: str | None = None
    trust: bool = False
    file_endpoint: bool = False
    check: bool = True
    check_scan: tuple[Path, ...] = ()
    serving: configs.Serving = field(default_factory=configs.Serving)


def add(source: str, repository: Path, options: Options, say: Say) -> str:
    """Add the bundle as a new model or a new version of one. Returns the model's name."""
    with tempfile.TemporaryDirectory(prefix="monai-triton-add-") as scratch:
        found = find_source(source, Path(scratch))
        name, network_name = _names(found, options)
        bundle = Bundle(found, trust=options.trust)
        say(f"Reading {found.name}. Its expressions and scripts run now, and never in the server.")
        spec, shape = describe(
            bundle,
            network_name,
            keep_largest=options.keep_largest,
            axis_order=options.axis_order,
            say=say,
        )
        _Addition(bundle, spec, shape, repository / name, options, say).run()
    return name


def add_spleen(
    repository: Path, weights: str | None, say: Say, *, tutorial: bool = False, check: bool = True
) -> None:
    """Write `spleen_seg` and `segmentation_3d`. `weights` is a SOURCE, or just a weights file."""
    published = "tutorial" if tutorial else "spleen_ct_segmentation"
    file = Path(weights) if weights and (tutorial or is_weights_file(weights)) else None
    options = Options("spleen_seg", "segmentation_3d", file, keep_largest=True, check=check)
    add(weights if weights and not file else published, repository, options, say)


def _names(source: Source, options: Options) -> tuple[str, str]:
    name = (
        options.name or source.recipe.name or re.sub(r"[^\w.-]", "_", source.name, flags=re.ASCII)
    )
    own = None if options.name else source.recipe.network_name
    names = name, options.network_name or own or f"{name}_network"
    for candidate in names:
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}", candidate):
            raise MonaiTritonError(
                f"{candidate!r} cannot name a model: use letters, digits, '_', '-' and '.'"
            )
    if names[0] == names[1]:
        raise MonaiTritonError("the pipeline and its network need different names")
    return names


@dataclass(frozen=True)
class _Addition:
    bundle: Bundle
    spec: PipelineSpec
    shape: tuple[int, ...]  # of a typical input of the network, channels first
    folder: Path  # of the pipeline model
    options: Options
    say: Say

    def run(self) -> None:
        source, repository, given = self.bundle.source, self.folder.parent, self.options.weights
        pipelines = [
            v
            for v in layout.versions(self.folder)
            if (self.folder / str(v) / layout.EXPORT).exists()
        ]
        networks = self._network_versions()
        latest = max([0, *pipelines, *networks])
        network, pipeline, *endpoint = self._models(served=bool(latest))
        file = source.weights(given, self.bundle.own_weights())
        weights = Weights(
            source=f"{source.name} with {given.name}" if given else source.name,
            sha256=digest(file),
            demo=source.recipe.demo and not given,
        )
        if latest in pipelines and latest in networks and self._holds(latest, weights):
            version, outcome = latest, "is up to date"
        else:
            version, outcome = latest + 1, "was added"
            exported, export = self._export(file, weights, version)
            network.files = {exported.name: exported}
            pipeline.files = {
                "model.py": MODEL_PY,
                layout.PIPELINE: self.spec.dumps(),
                layout.EXPORT: export.dumps(),
            }
        network.version = pipeline.version = version
        store(repository, [network, pipeline, *endpoint])
        self.say(
            f"{self.folder.name} version {version} {outcome} in {repository}, with {self.spec.network.model}."
        )

    def _network_versions(self) -> list[int]:
        folder = self.folder.parent / self.spec.network.model
        if not (folder / layout.CONFIG).exists():
            return []
        return layout.loadable_versions(folder, layout.read_config(folder))

    def _models(self, *, served: bool) -> list[Model]:
        """The network, the pipeline and any file endpoint, with their configs."""
        spec, options, name = self.spec, self.options, self.folder.name
        network = configs.network_config(
            spec, self.bundle.source.recipe, self.shape, options.runtime
        )
        if spec.task == "segmentation":
            pipeline = configs.segmentation_config(name, spec, options.input_type)
        else:
            pipeline = configs.classification_config(name, spec)
        fresh = [network, pipeline]
        if options.file_endpoint:
            if spec.task != "segmentation" or spec.mask_shape:
                raise MonaiTritonError(
                    "--file-endpoint is for models that give a mask on the scan's grid"
                )
            fresh += file_endpoint_configs(pipeline)
        models = [Model(current_config(self.folder.parent, c, served=served)) for c in fresh]
        configs.set_parameters(models[1].config, configs.published(spec))
        configs.tune(models[1].config, models[0].config, options.serving)
        for step in models[2:4]:
            step.files = {"model.py": MODEL_PY}
        return models

    def _holds(self, version: int, weights: Weights) -> bool:
        folder = self.folder / str(version)
        export = Export.parse((folder / layout.EXPORT).read_text(), layout.EXPORT)
        return (
            export.weights == weights
            and (folder / layout.PIPELINE).read_text() == self.spec.dumps()
        )

    def _export(self, file: Path, weights: Weights, version: int) -> tuple[Path, Export]:
        spec, source = self.spec, self.bundle.source
        original = self.bundle.network(file)
        exported = export_network(
            original,
            spec,
            self.shape,
            runtime=self.options.runtime,
            folder=source.scratch,
            say=self.say,
        )
        export = Export(
            weights=weights,
            network_version=version,
            half_on_gpu=exported.half_on_gpu,
            stride=exported.stride,
            rewrites=exported.rewrites,
            probe_shape=self.shape if source.recipe.network_shape else exported.probe_shape,
        )
        # Building the engine also shows that the server can load this spec.
        if spec.task == "classification":
            Classifier(spec, torch.device("cpu"))
        else:
            segmenter = Segmenter(spec, export, torch.device("cpu"))
            segmenter.rehearse()
            if not segmenter.has_fast_mode:
                self.say(
                    "No fast mode: it needs sliding windows, an argmax and a purely local network."
                )
        if self.options.check:
            paths = list(self.options.check_scan)
            scan = read_scan(paths) if paths else proof.synthetic_scan(spec, self.shape[1:])
            proof.prove(
                spec, export, exported.network, StockBundle(self.bundle, original), scan, self.say
            )
        return exported.file, export
