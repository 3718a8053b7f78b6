"""`add`: one bundle becomes a pipeline model and the network model that it calls."""

import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from monai_triton.core.errors import MonaiTritonError
from monai_triton.finding.reading import read_scan
from monai_triton_server.adding import proof
from monai_triton_server.adding.file_endpoint import file_endpoint_configs
from monai_triton_server.adding.ownership import check_ownership, stored_specs
from monai_triton_server.adding.store import Model, store, with_owners_edits
from monai_triton_server.engine.rehearsal import rehearse
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.stored import Export, NetworkFile, PipelineSpec, Weights
from monai_triton_server.repository import configs, layout
from monai_triton_server.repository.files import EXPORT, PIPELINE, digest, versions
from monai_triton_server.repository.integrity import DamagedError, PipelineVersion, short
from monai_triton_server.repository.survey import survey
from monai_triton_server.repository.transaction import locked
from monai_triton_server.runtimes.export import export_network, stored_fault
from monai_triton_server.runtimes.onnx import tensorrt
from monai_triton_server.sources.bundle.config import Bundle
from monai_triton_server.sources.bundle.describe import describe
from monai_triton_server.sources.bundle.find import Source, find_source, is_weights_file
from monai_triton_server.sources.bundle.stock import StockBundle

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
class _Plan:
    """What is to be stored, given the repository as it is while the lock is held."""

    models: list[Model]  # the network, the pipeline and any file endpoint
    version: int  # for a new one
    filling: bool  # a checkout has that version's folders already, without weights
    newest: PipelineVersion | None  # unless it is damaged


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
        with locked(repository):
            self._plan()  # so that a refusal comes before the download
        file = source.weights(given, self.bundle.own_weights())
        weights = Weights(
            source=f"{source.name} with {given.name}" if given else source.name,
            sha256=digest(file),
            demo=source.recipe.demo and not given,
        )
        if not self._store(file, weights, None):
            # Exporting is slow, so it takes no lock, and the version is chosen only afterwards.
            self._store(file, weights, self._export(file, weights))
        self._name_damage()

    def _store(self, file: Path, weights: Weights, new: tuple[Path, Export] | None) -> bool:
        """Returns False, and changes nothing, if that needs a `new` network and there is none."""
        repository = self.folder.parent
        with locked(repository):
            plan = self._plan()
            network, pipeline = plan.models[:2]
            if plan.newest and self._holds(plan.newest, file, weights, quietly=bool(new)):
                version, outcome = int(plan.newest.folder.name), "is up to date"
            elif new:
                version, outcome = plan.version, "was added"
                exported, export = new
                network.version = pipeline.version = version
                network.files = {exported.name: exported}
                pipeline.files = {
                    "model.py": MODEL_PY,
                    PIPELINE: self.spec.dumps(),
                    EXPORT: export.model_copy(update={"network_version": version}).dumps(),
                }
            else:
                return False
            store(repository, plan.models, filling=plan.filling)
        self.say(
            f"{self.folder.name} version {version} {outcome} in {repository}, with {self.spec.network.model}."
        )
        return True

    def _plan(self) -> _Plan:
        repository, fresh = self.folder.parent, self._fresh_configs()
        check_ownership(repository, fresh)
        network = repository / self.spec.network.model
        numbers = {*versions(self.folder), *versions(network)}
        called = {
            network,
            *(repository / s.network.model for s in stored_specs(self.folder).values()),
        }
        written = [
            *self.folder.glob(f"*/{EXPORT}"),
            *(f for n in called for f in n.glob("*/model.*")),
        ]
        filling = numbers == {1} and not written
        models = [with_owners_edits(repository, c, served=bool(written)) for c in fresh]
        self._tune(models[0].config, models[1].config, fresh[0], filling=filling)
        for step in models[2:]:
            if not versions(repository / step.config.name):
                step.files = {"model.py": MODEL_PY} if step.config.backend == "python" else {}
        entry = survey(repository).get(self.folder.name)
        latest = max(versions(self.folder), default=0)
        newest = entry.pipelines[latest] if entry and latest in entry.versions else None
        return _Plan(models, 1 if filling else max(numbers, default=0) + 1, filling, newest)

    def _fresh_configs(self) -> list[layout.ModelConfig]:
        """The network's, the pipeline's and any file endpoint's."""
        spec, options, name = self.spec, self.options, self.folder.name
        network = configs.network_config(
            spec, self.bundle.source.recipe, self.shape, options.runtime
        )
        if spec.task == "segmentation":
            pipeline = configs.segmentation_config(name, compile_plan(spec), options.input_type)
        else:
            pipeline = configs.classification_config(name, compile_plan(spec))
        if not options.file_endpoint:
            return [network, pipeline]
        if spec.task != "segmentation" or spec.mask_shape:
            raise MonaiTritonError(
                "--file-endpoint is for models that give a mask on the scan's grid"
            )
        endpoint = file_endpoint_configs(pipeline)
        if network.name in [config.name for config in endpoint]:
            raise MonaiTritonError(f"the file endpoint needs the name {network.name} for itself")
        return [network, pipeline, *endpoint]

    def _tune(
        self,
        network: layout.ModelConfig,
        pipeline: layout.ModelConfig,
        fresh_network: layout.ModelConfig,
        *,
        filling: bool,
    ) -> None:
        configs.set_parameters(pipeline, configs.published(compile_plan(self.spec)))
        configs.make_room(network, fresh_network, self.spec)
        if filling and not network.model_warmup:
            network.model_warmup.extend(fresh_network.model_warmup)
        configs.tune(pipeline, network, self.options.serving)
        stored = stored_specs(self.folder).values()
        graphs = (self.folder.parent / network.name).glob("*/model.onnx")
        tensorrt.accelerate(
            network,
            pipeline,
            [*(spec for spec in stored if spec.network.model == network.name), self.spec],
            asked=self.options.serving.tensorrt,
            cacheable=self._all_recorded(graphs),
        )

    def _all_recorded(self, networks: Iterable[Path]) -> bool:
        """Whether each of these files has its digest in an export.json, as format 1 has not."""
        entry = survey(self.folder.parent).get(self.folder.name)
        return set(networks) <= {
            v.network_file for v in (entry.pipelines.values() if entry else ())
        }

    def _holds(
        self, stored: PipelineVersion, file: Path, weights: Weights, *, quietly: bool
    ) -> bool:
        if stored.export.weights != weights or stored.spec.dumps() != self.spec.dumps():
            return False
        try:
            stored.check_network()
        except DamagedError:
            return False
        config = self._fresh_configs()[0]
        network = stored.network_folder / layout.model_file(config)
        # The same weights may be meant for a network that has since been defined otherwise.
        fault = stored_fault(network, self.bundle.network(file), self.shape, config)
        if fault and not stored.network_file and not quietly:
            self.say(
                f"Warning: {short(network)} is unfit: {fault}. Remove {stored.folder} and "
                f"{stored.network_folder} when the new version is there."
            )
        return not fault

    def _name_damage(self) -> None:
        entries = survey(self.folder.parent)
        for name in (self.folder.name, self.spec.network.model):
            for version, why in sorted(entries[name].damaged.items()):
                self.say(
                    f"Warning: {name} version {version} is damaged: {why}. Restore or remove "
                    f"{entries[name].folder / str(version)}."
                )

    def _export(self, file: Path, weights: Weights) -> tuple[Path, Export]:
        spec, source, cpu = self.spec, self.bundle.source, torch.device("cpu")
        original = self.bundle.network(file)
        config = self._fresh_configs()[0]
        exported = export_network(
            original,
            spec,
            self.shape,
            config,
            input_range=rehearse(compile_plan(spec), cpu)
            if spec.task == "segmentation"
            else (0, 1),
            file=source.scratch / "exported" / layout.model_file(config),
            say=self.say,
        )
        export = Export(
            weights=weights,
            network_file=NetworkFile(name=exported.file.name, sha256=digest(exported.file)),
            half_on_gpu=exported.half_on_gpu,
            stride=exported.stride,
            rewrites=exported.rewrites,
            probe_shape=self.shape if source.recipe.network_shape else exported.probe_shape,
        )
        plan = compile_plan(spec, export)
        if spec.task == "segmentation" and "fast" not in plan.modes:
            self.say(
                "No fast mode: it needs sliding windows, an argmax and a purely local network."
            )
        if self.options.check:
            paths = list(self.options.check_scan)
            scan = read_scan(paths) if paths else proof.synthetic_scan(plan, self.shape[1:])
            proof.prove(plan, exported.network, StockBundle(self.bundle, original), scan, self.say)
        return exported.file, export
