"""`add`: one source becomes a pipeline model and the network model that it calls."""

import contextlib
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from monai_triton.core.contract import START_ON_REQUEST
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.adding.draft import Draft, ExportedNetwork, exporter_of
from monai_triton_server.adding.options import AddOptions as AddOptions
from monai_triton_server.adding.proving import Prover, can_prove
from monai_triton_server.adding.stages import ChainBuilder, about_chain, drafts_in, has_stages
from monai_triton_server.adding.store import Destination, NewModel
from monai_triton_server.engine.scores import Network
from monai_triton_server.messages import Say
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.steps import axis_order
from monai_triton_server.plan.stored import Export, Proof, SpecError, Weights
from monai_triton_server.repository import card, configs, layout, upgrades
from monai_triton_server.repository.files import ABOUT, EXPORT, PIPELINE, PROOF, versions
from monai_triton_server.repository.integrity import DamagedError, PipelineVersion, short_name
from monai_triton_server.repository.survey import survey
from monai_triton_server.repository.transaction import locked
from monai_triton_server.runtimes import RUNTIMES
from monai_triton_server.sources import find_source, is_weights_file
from monai_triton_server.sources.axis_order import stated_order
from monai_triton_server.sources.base import Source

MODEL_PY = '''"""Triton's entry point. What the model does is stated in its config and its pipeline.json."""

from monai_triton_server.backend.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''


def add(text: str, repository: Path, options: AddOptions, say: Say) -> str:
    """Add the source that `text` names, as a new model or a new version. Returns its name."""
    return _added(text, repository, options, say).name


def _added(text: str, repository: Path, options: AddOptions, say: Say) -> "_Addition":
    exporter_of(RUNTIMES[options.runtime]).check_tools()
    with tempfile.TemporaryDirectory(prefix="monai-triton-add-") as scratch:
        source = find_source(text, Path(scratch), options.trust)
        source.select(options, say)
        (addition := _Addition(source, repository, options, Path(scratch), say)).run()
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
    loaded = _added(
        weights if weights and not file else published, repository, options, say
    ).draft.digests
    return {os.path.abspath(path): digest for path, digest in loaded.items() if path.exists()}


def _names(source: Source, options: AddOptions) -> tuple[str, str]:
    name = options.name or source.recipe.name or configs.model_name(source.name)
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


def _is_proved(stored: PipelineVersion | None) -> bool:
    return bool(stored and (proof := stored.proof) and proof.is_conclusive)


class _Addition:
    """One source on its way into a repository."""

    def __init__(
        self, source: Source, repository: Path, options: AddOptions, scratch: Path, say: Say
    ) -> None:
        self.repository, self.options, self.say = repository, options, say
        self.name, self.network_name = _names(source, options)
        order = source.axis_order(stated_order(options.axis_order, options.like, say), say)
        with locked(repository):
            models = survey(repository)
        self.chains = ChainBuilder(self.name, models, order, options, scratch, say)
        self.stages, drafted = self.chains.stages_of(source)
        self.draft = Draft(source, self.network_name, drafted, order, options, say)
        self.spec, self.plan, self.exporter = self.draft.spec, self.draft.plan, self.draft.exporter
        if self.plan.task == "segmentation":
            pipeline = configs.segmentation_config(self.name, self.plan, options.input_type)
        else:
            pipeline = configs.classification_config(self.name, self.plan)
        if source.recipe.on_demand:
            layout.set_parameters(pipeline, {START_ON_REQUEST: "true"})
        endpoint = (
            configs.file_endpoint_configs(pipeline, self.plan) if options.file_endpoint else []
        )
        self.configs = [self.exporter.config, pipeline, *endpoint]
        self._file = self.draft.runtime.file

    def run(self) -> None:
        with locked(self.repository):
            # Check the destination now, so that a refusal comes before any download.
            self._check_order(Destination.of(self.repository, self.configs))
        trained, weights = self.draft.trained, self.draft.weights
        # Exporting and proving are slow, so they take no lock, and the version is chosen afterwards.
        with locked(self.repository):
            destination = Destination.of(self.repository, self.configs)
            stored, proof = self._up_to_date(destination, weights, self.say), None
        check = self.options.check and can_prove(trained)
        for draft in () if check else (self.draft, *drafts_in(self.stages)):
            if draft.trained.needs_proof:
                raise MonaiTritonError(draft.trained.needs_proof)
        if self.options.check and not check:
            self._tell_unproved(f"{trained.reference}", stored)
        if stored and check and (self.options.check_scan or not _is_proved(stored)):
            networks = self.exporter.load(stored.network_folder / self._file, len(trained.networks))
            proof = self._prove(stored.export, networks)
        if not (stored and self._store(None, proof)):
            new = self._export()
            self._store(new, self._prove(new.record, new.networks) if check else proof)
        models = survey(self.repository)
        for name in dict.fromkeys((self.name, *(spec.network.model for spec in self.spec.chain))):
            for complaint in models[name].complaints:
                self.say(f"Warning: {complaint}. Mend it, or run `monai-triton-server remove`.")

    def _check_order(self, destination: Destination) -> None:
        """Refuse a version without an axis order after a version with one: it was forgotten."""
        if axis_order(self.spec) or self.plan.task != "segmentation" or self.plan.mask_shape:
            return
        cure = "--like TRAINING_IMAGE, or --axis-order"
        served = (stage for stage in self.stages if not stage.draft)
        if stage := next((own.name for own in served if not axis_order(own.spec)), None):
            cure += f" for its stage {stage}, which you must add again first"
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

    def _export(self) -> ExportedNetwork:
        for stage in self.stages:  # now, and not under the lock
            self.chains.record(stage)
        new = self.draft.export(self.chains.scratch / "exported")
        plan = compile_plan(self.spec, new.record)  # only now is a fast mode known
        could_be_fast = plan.task == "segmentation" and not plan.parts[0].tiling.step
        if could_be_fast and "fast" not in plan.modes:
            needs = "sliding windows, an argmax and a purely local network"
            self.say(
                f"No fast mode: it needs {'inputs of any size' if new.record.compiled else needs}."
            )
        return new

    def _prove(self, export: Export, networks: Sequence[Network]) -> Proof:
        prover = Prover(self.chains, self.options.check_scan, self.say)
        return prover.prove(self.draft, self.stages, export, networks)

    def _store(self, new: ExportedNetwork | None, proof: Proof | None) -> bool:
        """Store the version. Returns False, and changes nothing, if that needs a `new` network."""
        with locked(self.repository):
            destination = Destination.of(self.repository, self.configs)
            network, pipeline, *steps = destination.models
            good, version = destination.existing.good, max(destination.existing.stamps, default=0)
            stage_networks: list[NewModel] = []
            if self._up_to_date(destination, self.draft.weights, lambda _: None):
                outcome = "is up to date"
            elif new:
                outcome, version = "was added", destination.version
                stages, stage_networks = self.chains.placed(self.stages, destination)
                export = new.record.model_copy(
                    update={"network_version": version, "stages": stages}
                )
                good[version] = PipelineVersion(pipeline.folder / str(version), self.spec, export)
                network.version = pipeline.version = version
                network.files = {file.name: new.file.with_name(file.name) for file in export.files}
                records = {PIPELINE: self.spec.dumps(), EXPORT: export.dumps()}
                pipeline.files = {"model.py": MODEL_PY, **records}
            else:
                return False
            # No mask depends on these two, so a version that is there may gain them.
            folder, notes = good[version].folder, {PROOF: proof.dumps()} if proof else {}
            if (about := about_chain(self.draft.trained.about, self.stages)) != good[version].about:
                notes[ABOUT], good[version] = about.dumps(), replace(good[version], about=about)
            if pipeline.files:
                pipeline.files |= notes
            elif os.access(folder, os.W_OK):
                pipeline.replaced = {folder / name: text for name, text in notes.items()}
            else:
                proof = None
            for step in (step for step in steps if not versions(step.folder)):
                step.files = {"model.py": MODEL_PY} if step.config.backend == "python" else {}
            self._configure(destination, good, proof)
            destination.store(stage_networks)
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
        self, destination: Destination, weights: Weights, warn: Say
    ) -> PipelineVersion | None:
        """Return the newest stored version, if it is good and is what this `add` would write."""
        existing = destination.existing
        stored = existing.good.get(max(existing.stamps, default=0))
        wanted = weights, self.spec.dumps()
        if not stored or (stored.export.weights, stored.spec.dumps()) != wanted:
            return None
        if not has_stages(stored, self.stages, destination.found):
            return None
        try:
            stored.check_network()
        except DamagedError:
            return None
        # The same weights may be meant for a network that has since been defined otherwise.
        network = stored.network_folder / self._file
        fault = self.exporter.fault(network, *self.draft.trained.networks)
        if fault and not stored.network_file:
            warn(
                f"Warning: {short_name(network)} is unfit: {fault}. Remove {stored.folder} and "
                f"{stored.network_folder} when the new version is there."
            )
        return None if fault else stored
