"""`add`: one source becomes a pipeline model and the network model that it calls."""

import contextlib
import os
import pkgutil
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from monai_triton.core.digests import file_digest, sha256
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.report import AS_STORED
from monai_triton_server.adding import check_scan
from monai_triton_server.adding.proof import ProofComparison
from monai_triton_server.adding.store import Destination
from monai_triton_server.engine.classify import Classifier
from monai_triton_server.engine.scores import Network
from monai_triton_server.messages import Say, explained
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.plan import Plan
from monai_triton_server.plan.steps import axis_order
from monai_triton_server.plan.stored import Export, NetworkFile, Proof, SpecError, Weights
from monai_triton_server.repository import card, configs, layout, upgrades
from monai_triton_server.repository.files import ABOUT, EXPORT, PIPELINE, PROOF, versions
from monai_triton_server.repository.integrity import DamagedError, PipelineVersion, short_name
from monai_triton_server.repository.survey import survey
from monai_triton_server.repository.transaction import locked
from monai_triton_server.runtimes import RUNTIMES, probes
from monai_triton_server.runtimes.base import Runtime
from monai_triton_server.runtimes.export import Exporter
from monai_triton_server.sources import find_source, is_weights_file
from monai_triton_server.sources.axis_order import stated_order
from monai_triton_server.sources.base import Source, SourceOptions, TrainedModel

MODEL_PY = '''"""Triton's entry point. What the model does is stated in its config and its pipeline.json."""

from monai_triton_server.backend.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''


@dataclass(frozen=True)
class AddOptions(SourceOptions):
    """The options of the `add` command, whose help explains them."""

    name: str | None = None
    network_name: str | None = None
    keep_largest: bool = False
    input_type: str = "fp32"
    runtime: str = "torchscript"
    axis_order: str | None = None
    like: Path | None = None
    trust: bool = False
    file_endpoint: bool = False
    check: bool = True
    check_scan: tuple[Path, ...] = ()
    serving: configs.ServingOptions = field(default_factory=configs.ServingOptions)


@dataclass(frozen=True)
class _Exported:
    """An exported network: its file, its record, and its folds as loaded from that file."""

    file: Path
    record: Export
    networks: Sequence[Network]


def add(text: str, repository: Path, options: AddOptions, say: Say) -> str:
    """Add the source that `text` names, as a new model or a new version. Returns its name."""
    return _added(text, repository, options, say).name


def _added(text: str, repository: Path, options: AddOptions, say: Say) -> "_Addition":
    _exporter_of(RUNTIMES[options.runtime]).check_tools()
    with tempfile.TemporaryDirectory(prefix="monai-triton-add-") as scratch:
        source = find_source(text, Path(scratch), options.trust)
        source.select(options, say)
        (addition := _Addition(source, repository, options, say)).run(Path(scratch))
    return addition


def add_spleen(
    repository: Path, weights: str | None, say: Say, *, tutorial: bool = False, check: bool = True
) -> dict[str, str]:
    """Write `spleen_seg` and `segmentation_3d`. `weights` is a SOURCE, or just a weights file.

    Returns the sha256 of each weights file that it loaded, unless that was a temporary one.
    """
    published = "tutorial" if tutorial else "spleen_ct_segmentation"
    file = Path(weights) if weights and (tutorial or is_weights_file(weights)) else None
    options = AddOptions(
        "spleen_seg", "segmentation_3d", weights=file, keep_largest=True, check=check
    )
    loaded = _added(weights if weights and not file else published, repository, options, say).loaded
    return {os.path.abspath(path): digest for path, digest in loaded.items() if path.exists()}


def _exporter_of(runtime: Runtime) -> type[Exporter]:
    exporter: type[Exporter] = pkgutil.resolve_name(runtime.exporter)
    return exporter


def _names(source: Source, options: AddOptions) -> tuple[str, str]:
    name = options.name or source.recipe.name or re.sub(r"(?a)[^\w.-]", "_", source.name)
    from_recipe = None if options.name else source.recipe.network_name
    names = name, options.network_name or from_recipe or f"{name}_network"
    for candidate in names:
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}", candidate):
            raise MonaiTritonError(
                f"{candidate!r} cannot name a model: use letters, digits, '_', '-' and '.'"
            )
    if names[0] == names[1]:
        raise MonaiTritonError("the pipeline and its network need different names")
    return names


def _weights(source: Source, digests: Sequence[str], given: Path | None) -> Weights:
    """Return the weights' record. Several files get the digest of their digests, in loading order."""
    first, *others = digests
    digest = sha256("".join([first, *others]).encode()) if others else first
    origin = f"{source.name} with {given.name}" if given else source.name
    return Weights(source=origin, sha256=digest, demo=source.recipe.demo and not given)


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


def _is_proved(stored: PipelineVersion | None) -> bool:
    return bool(stored and (proof := stored.proof) and proof.is_conclusive)


class _Addition:
    """One source on its way into a repository."""

    def __init__(self, source: Source, repository: Path, options: AddOptions, say: Say) -> None:
        self.source, self.repository, self.options, self.say = source, repository, options, say
        self.name, self.network_name = _names(source, options)
        self.loaded: dict[Path, str] = {}  # the sha256 of each weights file
        order = source.axis_order(stated_order(options.axis_order, options.like, say), say)
        # The order to which we turn scans, a step that the makers' code does not have.
        self.reordering = None if order == AS_STORED else order
        self.spec, shape = source.describe(
            self.network_name, options.keep_largest, self.reordering, say
        )
        if order == AS_STORED and not axis_order(self.spec):
            self.spec = self.spec.model_copy(update={"as_stored": True})
        runtime, fixed = RUNTIMES[options.runtime], source.recipe.network_shape
        if runtime.tensor_names:
            names = dict(zip(("input", "output"), runtime.tensor_names, strict=True))
            renamed = self.spec.network.model_copy(update=names)
            self.spec = self.spec.model_copy(update={"network": renamed})
        self.plan = plan = compile_plan(self.spec)
        if runtime.is_compiled:
            shape = (shape[0], *fixed) if fixed else _only_input(plan, shape, options.runtime)
        if len(plan.networks) > 1 and not runtime.has_folds:
            raise MonaiTritonError(
                f"an ensemble cannot be served with --runtime {options.runtime}, nor can several "
                "folds or parts"
            )
        network = configs.network_config(plan, runtime, shape, fixed, source.recipe.network_batch)
        if plan.task == "segmentation":
            pipeline = configs.segmentation_config(self.name, plan, options.input_type)
        else:
            pipeline = configs.classification_config(self.name, plan)
        endpoint = configs.file_endpoint_configs(pipeline, plan) if options.file_endpoint else []
        self.configs = [network, pipeline, *endpoint]
        self.exporter = _exporter_of(runtime)(runtime, plan, shape, network, say)
        self._file = runtime.file

    def run(self, scratch: Path) -> None:
        source, given = self.source, self.options.weights
        with locked(self.repository):
            # Check the destination now, so that a refusal comes before any download.
            self._check_order(Destination.of(self.repository, self.configs))
        trained = source.load(given, self.options.weights_key)
        for key in dict.fromkeys(trained.keys):
            self.say(f"Taking the weights under {key}.")
        for change in trained.changes:
            self.say(f"Note: {change}.")
        self.loaded = {file: file_digest(file) for file in trained.files}
        weights = _weights(source, [self.loaded[file] for file in trained.files], given)
        # Exporting and proving are slow, so they take no lock, and the version is chosen afterwards.
        with locked(self.repository):
            destination = Destination.of(self.repository, self.configs)
            stored, proof = self._up_to_date(destination, trained, weights, self.say), None
        check = self.options.check and callable(trained.reference)
        if trained.needs_proof and not check:
            raise MonaiTritonError(trained.needs_proof)
        if self.options.check and not check:
            self._tell_unproved(f"{trained.reference}", stored)
        if stored and check and (self.options.check_scan or not _is_proved(stored)):
            networks = self.exporter.load(stored.network_folder / self._file, len(trained.networks))
            proof = self._prove(trained, stored.export, networks, scratch)
        if not (stored and self._store(trained, weights, None, proof)):
            new = self._export(trained, weights, scratch / "exported")
            if check:
                proof = self._prove(trained, new.record, new.networks, scratch)
            self._store(trained, weights, new, proof)
        models = survey(self.repository)
        for complaint in (*models[self.name].complaints, *models[self.network_name].complaints):
            self.say(f"Warning: {complaint}. Mend it, or run `monai-triton-server remove`.")

    def _check_order(self, destination: Destination) -> None:
        """Refuse a version without an axis order after a version with one: it was forgotten."""
        if axis_order(self.spec) or self.plan.task != "segmentation" or self.plan.mask_shape:
            return
        cure = "--like TRAINING_IMAGE, or --axis-order"
        specs = {} if destination.filling else destination.existing.specs
        if specs and (known := axis_order(specs[max(specs)])):
            raise MonaiTritonError(
                f"version {max(specs)} of {self.name} has the axis order {known}, and this one "
                f"would have none. State the order of its training set with {cure}."
            )
        self.say(
            f"Warning: {self.name} does not reorient, so it takes each file as that is stored, and "
            f"refuses DICOM. To state the order of its training set, add it again with {cure}."
        )

    def _tell_unproved(self, cause: str, stored: PipelineVersion | None) -> None:
        if self.options.check_scan:
            raise MonaiTritonError(f"--check-scan cannot prove the model, since {cause}")
        if not _is_proved(stored):
            self.say(f"Warning: the model is not proved against its makers' code, since {cause}.")

    def _export(self, trained: TrainedModel, weights: Weights, folder: Path) -> _Exported:
        folder.mkdir()
        exporter = replace(self.exporter, trained_in_half=trained.trained_in_half)
        export, networks = exporter.export_folds(trained.networks, file := folder / self._file)
        record = NetworkFile(name=file.name, sha256=file_digest(file))
        export = export.model_copy(update={"weights": weights, "network_file": record})
        plan = compile_plan(self.spec, export)  # only now is it known whether it has a fast mode
        could_be_fast = plan.task == "segmentation" and not plan.parts[0].tiling.step
        if could_be_fast and "fast" not in plan.modes:
            needs = "sliding windows, an argmax and a purely local network"
            self.say(
                f"No fast mode: it needs {'inputs of any size' if export.compiled else needs}."
            )
        return _Exported(file, export, networks)

    def _prove(
        self, trained: TrainedModel, export: Export, networks: Sequence[Network], scratch: Path
    ) -> Proof:
        plan, order = compile_plan(self.spec, export), self.reordering
        folder = Path(tempfile.mkdtemp(dir=scratch))
        if paths := self.options.check_scan:
            scan = check_scan.given_scan(plan, paths, order, folder)
        else:
            size = self.exporter.shape[1:]
            scan = check_scan.synthetic_scan(plan, size, networks[0], order, folder)
        assert callable(trained.reference)
        reference = trained.reference(scan.reference_files, folder)
        if reduced := reference.reduced_run:
            (part,), networks = plan.parts, networks[: reduced.folds]
            folds = part.networks[: reduced.folds]
            part = replace(part, networks=folds, mirror_axes=reduced.mirror_axes)
            plan = replace(plan, parts=(part,))
        scan = scan.rounded_as(reference.affine)
        proof = ProofComparison(plan, networks, reference, scan, self.say).prove()
        for caveat in (caveat for caveat in proof.caveats if caveat not in trained.changes):
            self.say(f"Note: {caveat}.")
        if trained.needs_proof and not proof.is_conclusive:
            raise MonaiTritonError(trained.needs_proof)
        return proof

    def _store(
        self, trained: TrainedModel, weights: Weights, new: _Exported | None, proof: Proof | None
    ) -> bool:
        """Store the version. Returns False, and changes nothing, if that needs a `new` network."""
        with locked(self.repository):
            destination = Destination.of(self.repository, self.configs)
            network, pipeline, *steps = destination.models
            good, version = destination.existing.good, max(destination.existing.stamps, default=0)
            if self._up_to_date(destination, trained, weights, lambda _: None):
                outcome = "is up to date"
            elif new:
                outcome, version = "was added", destination.version
                export = new.record.model_copy(update={"network_version": version})
                good[version] = PipelineVersion(pipeline.folder / str(version), self.spec, export)
                network.version = pipeline.version = version
                network.files = {file.name: new.file.with_name(file.name) for file in export.files}
                records = {PIPELINE: self.spec.dumps(), EXPORT: export.dumps()}
                pipeline.files = {"model.py": MODEL_PY, **records}
            else:
                return False
            # No mask depends on these two, so a version that is there may gain them.
            folder, notes = good[version].folder, {PROOF: proof.dumps()} if proof else {}
            if trained.about != good[version].about:
                notes[ABOUT] = trained.about.dumps()
            if pipeline.files:
                pipeline.files |= notes
            elif os.access(folder, os.W_OK):
                pipeline.replaced = {folder / name: text for name, text in notes.items()}
            else:
                proof = None
            for step in (step for step in steps if not versions(step.folder)):
                step.files = {"model.py": MODEL_PY} if step.config.backend == "python" else {}
            self._configure(destination, good, proof)
            destination.store()
        where = f"in {self.repository}, with {self.network_name}"
        self.say(f"{self.name} version {version} {outcome} {where}.")
        return True

    def _configure(
        self, destination: Destination, good: dict[int, PipelineVersion], proof: Proof | None
    ) -> None:
        """Fit the two configs to the options and to all `good` versions, the new one included.

        `proof` is the newest version's, if it is not on disk yet.
        """
        network, pipeline = (model.config for model in destination.models[:2])
        card.describe(pipeline, self.plan)
        configs.make_room(network, self.configs[0], self.plan)
        if destination.filling and not network.model_warmup:
            network.model_warmup.extend(self.configs[0].model_warmup)
        configs.tune(pipeline, network, self.options.serving)
        existing, network_folder = destination.existing, destination.models[0].folder
        callers = []
        for number, spec in sorted((existing.specs | {max(good): self.spec}).items()):
            export = good[number].export if number in good else None
            with contextlib.suppress(SpecError):  # then it cannot be served either
                if spec.network.model == network.name:
                    callers.append(compile_plan(spec, export))
        with_digest = {stored.network_file for stored in existing.pipelines.values()}
        recorded = set(network_folder.glob(f"*/{self._file}")) <= with_digest
        self.exporter.tune(network, pipeline, callers, self.options.serving.tensorrt, recorded)
        if layout.may_update(network_folder):
            upgrades.mend(network)
        if layout.may_update(existing.folder):
            upgrades.mend(pipeline)
            card.write_card(pipeline, good, proof)

    def _up_to_date(
        self, destination: Destination, trained: TrainedModel, weights: Weights, warn: Say
    ) -> PipelineVersion | None:
        """Return the newest stored version, if it is good and is what this `add` would write."""
        existing = destination.existing
        stored = existing.good.get(max(existing.stamps, default=0))
        wanted = weights, self.spec.dumps()
        if not stored or (stored.export.weights, stored.spec.dumps()) != wanted:
            return None
        try:
            stored.check_network()
        except DamagedError:
            return None
        # The same weights may be meant for a network that has since been defined otherwise.
        network = stored.network_folder / self._file
        fault = self.exporter.fault(network, *trained.networks)
        if fault and not stored.network_file:
            warn(
                f"Warning: {short_name(network)} is unfit: {fault}. Remove {stored.folder} and "
                f"{stored.network_folder} when the new version is there."
            )
        return None if fault else stored
