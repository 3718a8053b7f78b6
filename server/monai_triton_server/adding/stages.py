"""A new model's earlier stages. Each is stored once, however many models run it.

A stage's description goes into the `pipeline.json` of each model that runs it. Its network is a model
of the repository: a served model's own, or else one that is named for the stage and its content.
"""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from monai_triton.core.digests import sha256
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.summary import some
from monai_triton_server.adding.draft import Draft, DraftStage, ExportedNetwork, exporter_of
from monai_triton_server.adding.options import AddOptions
from monai_triton_server.adding.store import Destination, NewModel
from monai_triton_server.engine.scores import Network
from monai_triton_server.messages import Say
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.stored import About, Export, PipelineSpec, StoredStage, Weights
from monai_triton_server.repository import configs, layout
from monai_triton_server.repository.integrity import PipelineVersion
from monai_triton_server.repository.survey import Survey
from monai_triton_server.runtimes import RUNTIMES
from monai_triton_server.sources.base import ServedName, Source


@dataclass
class StageModel:
    """The model that runs as a stage: one that is `stored` already, or else its source's `draft`."""

    name: str
    draft: Draft | None  # None: it is a served model
    stored: PipelineVersion | None
    earlier: Sequence["StageModel"] = ()  # of the draft
    exported: ExportedNetwork | None = None

    @property
    def spec(self) -> PipelineSpec:
        """The stage's description."""
        own = self.stored or self.draft
        assert own
        return own.spec

    @property
    def weights(self) -> Weights:
        """The record of the stage's weights."""
        own = self.stored.export if self.stored else self.draft
        assert own
        return own.weights

    def is_stored_as(self, other: PipelineVersion) -> bool:
        """Whether that calls this stage's networks. Equal weights may be in networks that differ."""
        if other.spec.dumps() != self.spec.dumps():
            return False
        return not self.stored or _networks(other) == _networks(self.stored)


@dataclass
class ChainBuilder:
    """Finds and exports the stages of the model `name`. `models` are the repository's at the start."""

    name: str
    models: Survey
    order: str | None
    options: AddOptions
    scratch: Path
    say: Say
    _known: dict[str, StageModel] = field(default_factory=dict)  # by content

    def stages_of(self, source: Source) -> tuple[list[StageModel], list[DraftStage]]:
        """Return a source's stages, and what its draft needs of each."""
        models, drafted = [], []
        for wanted in source.stages():
            own = wanted.source
            models.append(
                model := self._served(own) if isinstance(own, ServedName) else self._new(own)
            )
            stored = StoredStage(name=model.name, use=wanted.use, pipeline=model.spec)
            drafted.append(DraftStage(stored, model.weights))
        return models, drafted

    def _served(self, wanted: ServedName) -> StageModel:
        name, model = wanted.name, self.models.get(wanted.name)
        if name == self.name:
            raise MonaiTritonError(f"{name} cannot be its own stage: that is a cycle")
        if not model or model.kind != "pipeline":
            served = sorted(n for n, own in self.models.items() if own.kind == "pipeline")
            raise MonaiTritonError(
                f"the stage {name} is missing: add that model to the repository first. It has "
                f"{some(served, 12) or 'no model yet'}"
            )
        number = wanted.version or max(model.stamps, default=0)
        if not (stored := model.good.get(number)):
            cause = model.fault or model.damaged.get(number, "it has no such version")
            raise MonaiTritonError(f"version {number} of {name} cannot be a stage: {cause}")
        if lost := _lost_network(stored, self.models):
            raise MonaiTritonError(f"{name} cannot be a stage, as {lost} is missing; add it again")
        if not stored.export.weights.sha256:
            raise MonaiTritonError(
                f"{name} cannot be a stage, as its weights are unknown; add it again"
            )
        if way := _way_to(self.name, stored.spec):
            raise MonaiTritonError(
                f"{name} cannot be a stage of {self.name}: that is a cycle, since {name} runs "
                + ", which runs ".join(way)
            )
        return StageModel(name, None, stored)

    def _new(self, source: Source) -> StageModel:
        earlier, drafted = self.stages_of(source)
        options = AddOptions(runtime=self.options.runtime)
        draft = Draft(source, "stage", drafted, self.order, options, self.say)
        content = _content(draft.spec, draft.weights)
        name = configs.model_name(f"{source.name[:80]}_stage_{content[:8]}")
        network = draft.spec.network.model_copy(update={"model": name})
        draft.spec = draft.spec.model_copy(update={"network": network})
        twin = next(self._twins(content, self.models), None)
        return self._known.setdefault(content, StageModel(source.name, draft, twin, earlier))

    def _twins(self, content: str, models: Survey) -> Iterator[PipelineVersion]:
        """Yield the stored models and stages with this content. Ours come first, to stay up to date."""
        others_last = sorted(models.items(), key=lambda item: item[0] != self.name)
        versions = (good for _, model in others_last for good in reversed(model.good.values()))
        stages = (stage for version in versions for stage in version.chain)
        alike = (s for s in stages if _content(s.spec, s.export.weights) == content)
        return (stage for stage in alike if not _lost_network(stage, models))

    def record(self, stage: StageModel) -> Export:
        """Return a stage's record. A new stage is exported first, and has no version's number yet."""
        if stored := stage.stored:
            return stored.export.model_copy(update={"network_version": stored.network_version})
        earlier = tuple(map(self.record, stage.earlier))
        return self._exported(stage).record.model_copy(update={"stages": earlier})

    def networks(self, stage: StageModel) -> list[Network]:
        """Return a callable for each network of a stage's chain, as loaded from the networks' files."""
        if stage.stored:
            return [fold for own in stage.stored.chain for fold in self._loaded(own)]
        earlier = (fold for own in stage.earlier for fold in self.networks(own))
        return [*self._exported(stage).networks, *earlier]

    def _exported(self, stage: StageModel) -> ExportedNetwork:
        if not stage.exported:
            assert stage.draft
            stage.exported = stage.draft.export(Path(tempfile.mkdtemp(dir=self.scratch), "stage"))
        return stage.exported

    def _loaded(self, stored: PipelineVersion) -> list[Network]:
        config = layout.read_config(stored.network_folder.parent)
        if not (kind := layout.runtime_of(config)):
            raise MonaiTritonError(
                f"{config.name} is no network that `add` wrote, so it cannot be proved"
            )
        runtime, plan = RUNTIMES[kind], compile_plan(stored.spec)
        exporter = exporter_of(runtime)(runtime, plan, (), config, self.say)
        return exporter.load(stored.network_folder / runtime.file, len(plan.networks))

    def placed(
        self, stages: Sequence[StageModel], destination: Destination
    ) -> tuple[tuple[Export, ...], list[NewModel]]:
        """Return the stages' records, and the networks to store."""
        new: dict[str, NewModel] = {}

        def place(stage: StageModel) -> Export:
            # Another `add` may have stored it meanwhile.
            for twin in self._twins(_content(stage.spec, stage.weights), destination.found):
                if stage.is_stored_as(twin):
                    return self.record(replace(stage, stored=twin))
            if stage.stored or not stage.draft:
                raise MonaiTritonError(
                    f"the stage {stage.name} was removed meanwhile; add the model again"
                )
            earlier, exported = tuple(map(place, stage.earlier)), self._exported(stage)
            config = copy.deepcopy(stage.draft.exporter.config)
            if config.name not in new:
                configs.tune_network(config, self.options.serving)
                files = {f.name: exported.file.with_name(f.name) for f in exported.record.files}
                new[config.name] = destination.stage_network(config, files)
            update = {"network_version": new[config.name].version, "stages": earlier}
            return exported.record.model_copy(update=update)

        return tuple(map(place, stages)), list(new.values())


def drafts_in(stages: Sequence[StageModel]) -> Iterator[Draft]:
    """Yield the draft of each stage that comes from a source, and of that stage's own stages."""
    for stage in stages:
        yield from [stage.draft] if stage.draft else ()
        yield from drafts_in(stage.earlier)


def has_stages(stored: PipelineVersion, stages: Sequence[StageModel], models: Survey) -> bool:
    """Whether a stored version runs these stages, and all their networks are still there."""
    pairs = zip(stored.spec.stages, stored.export.stages, strict=True)
    its = [PipelineVersion(stored.folder, stage.pipeline, export) for stage, export in pairs]
    return all(
        stage.is_stored_as(own) and not _lost_network(own, models)
        for stage, own in zip(stages, its, strict=True)
    )


def about_chain(own: About, stages: Sequence[StageModel]) -> About:
    """Return what a model's makers say of it, with the credits of the served models that it runs."""
    served = [(s.name, s.stored.about) for s in stages if s.stored and not s.draft]
    citations = (*own.citations, *(text for _, about in served for text in about.citations))
    licences = [own.licence, *(f"{a.licence} (of {name})" for name, a in served if a.licence)]
    licence = "; ".join(filter(None, licences)) or None
    return own.model_copy(update={"citations": tuple(dict.fromkeys(citations)), "licence": licence})


def _networks(stored: PipelineVersion) -> list[tuple[str, int]]:
    return [(own.spec.network.model, own.network_version) for own in stored.chain]


def _lost_network(stored: PipelineVersion, models: Survey) -> str | None:
    """Return a network's version that the chain calls, and that the repository cannot serve."""
    for name, version in _networks(stored):
        if name not in models or version not in models[name].versions:
            return f"{name}/{version}"
    return None


def _content(spec: PipelineSpec, weights: Weights) -> str:
    """Return a digest of all that decides a model's mask, whatever its networks are called."""
    return sha256(f"{_unnamed(spec).dumps()}{weights.sha256}".encode())


def _unnamed(spec: PipelineSpec) -> PipelineSpec:
    stages = tuple(s.model_copy(update={"pipeline": _unnamed(s.pipeline)}) for s in spec.stages)
    network = spec.network.model_copy(update={"model": ""})
    return spec.model_copy(update={"network": network, "stages": stages})


def _way_to(name: str, spec: PipelineSpec) -> list[str]:
    """Return the stages by which a model comes to run the model of this name, if it does."""
    for stage in spec.stages:
        if stage.name == name or (way := _way_to(name, stage.pipeline)):
            return [name] if stage.name == name else [stage.name, *way]
    return []
