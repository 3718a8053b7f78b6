"""What a `remove` takes and what it keeps, or why it is refused. Nothing is changed here."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.repository import layout
from monai_triton_server.repository.integrity import has_digest
from monai_triton_server.repository.survey import ENDPOINT_TASKS, Dependency, ModelFolder, Survey
from monai_triton_server.runtimes import RUNTIMES

MAY_BE_LINKS = (layout.CONFIG, layout.ARCHIVE)  # in a model's folder; only the link is removed


@dataclass
class RemovalPlan:
    """The folders that a `remove` concerns. It holds only while the repository stays locked."""

    callers: list[Path] = field(default_factory=list)  # models or a version, in the order to go
    networks: list[Path] = field(default_factory=list)  # models or versions, which go after them
    called: list[Path] = field(default_factory=list)  # the callers' network versions, kept or not
    kept: dict[Path, str] = field(default_factory=dict)  # network versions that stay, and why
    archive_links: list[Path] = field(default_factory=list)  # that lead into what goes

    @property
    def folders(self) -> list[Path]:
        """All that goes, in an order in which each state can be served."""
        return [*self.callers, *self.networks]

    @property
    def paths(self) -> list[Path]:
        """The folders and all that is in them, but for Python's bytecode. Parents come first."""
        found = (path for folder in self.folders for path in (folder, *sorted(folder.rglob("*"))))
        return [path for path in found if not _is_bytecode(path)]


def select(repository: Path, models: Survey, name: str, version: int | None) -> RemovalPlan:
    """Choose what goes. Raises if `add` did not write the model, or if something else needs it."""
    if name not in models:
        known = ", ".join(sorted(models)) or "none"
        raise MonaiTritonError(f"{repository} has no model named {name!r}; it has {known}")
    return _Selector(repository, models).select(models[name], version)


def refusal(reason: str, cure: str) -> MonaiTritonError:
    """Return the error for a `remove` that has removed nothing."""
    return MonaiTritonError(f"{reason}, so nothing was removed; {cure}")


class _Selector:
    def __init__(self, repository: Path, models: Survey) -> None:
        # A name, also from a record, is only ever looked up here, so that none can act as a path.
        self.repository, self.models = repository, models
        self.plan = RemovalPlan()

    def select(self, model: ModelFolder, version: int | None) -> RemovalPlan:
        if model.kind == "pipeline":
            self._take_pipeline(model, version)
        elif model.kind == "file endpoint":
            self._take_endpoint(model.folder.name, version)
        elif model.kind == "network":
            self._take_unused_network(model, version)
        else:
            raise refusal(f"nothing shows that `add` wrote {model.folder}", "delete it yourself")
        self._check_paths()
        self._check_links()
        return self.plan

    def _take_pipeline(self, model: ModelFolder, version: int | None) -> None:
        folder = _folder_of(model, version)
        endpoint = self._endpoint_of(folder.name) if version is None else []
        self.plan.callers = [*endpoint, folder]
        self._check_uncalled(version)
        for call in model.network_calls:
            if call.caller.is_relative_to(folder):
                self._find_network(model, call)
        for network in dict.fromkeys(called.parent.name for called in self.plan.called):
            self._take_network(self.models[network], with_unused=version is None)

    def _take_endpoint(self, name: str, version: int | None) -> None:
        pipeline = name.rpartition("_")[0]
        if pipeline in self.models or version is not None:
            raise refusal(
                f"{name} is a part of {pipeline}'s file endpoint", f"it goes with {pipeline}"
            )
        self.plan.callers = self._endpoint_of(pipeline)
        self._check_uncalled(None)

    def _endpoint_of(self, pipeline: str) -> list[Path]:
        found = (self.models.get(f"{pipeline}_{task}") for task in ENDPOINT_TASKS)
        return [model.folder for model in found if model and model.kind == "file endpoint"]

    def _check_uncalled(self, version: int | None) -> None:
        """Refuse to break a hand-written ensemble. One that asks for the newest version follows."""
        names = {folder.relative_to(self.repository).parts[0] for folder in self.plan.callers}
        for name, model in self.models.items():
            for called, wanted in () if model.folder in self.plan.callers else model.ensemble_steps:
                if called in names and version in (None, wanted):
                    raise refusal(f"{name} calls {called}", "change that ensemble first")

    def _find_network(self, pipeline: ModelFolder, call: Dependency) -> None:
        """Note the network's version that one of the pipeline's versions calls."""
        number = int(call.caller.name)
        # A damaged pipeline.json names no network, but the other versions and the default do.
        likely = {spec.network.model for spec in pipeline.specs.values()}
        names = {call.model} if call.model else {*likely, f"{pipeline.folder.name}_network"}
        for name in sorted(names & self.models.keys()):
            folder = self.models[name].folder / str(call.version or number)
            if call.model and self.models[name].kind != "network":
                self.plan.kept[folder] = "nothing shows that `add` wrote it"
            elif call.model or _holds_export(folder, pipeline, number):
                self.plan.called.append(folder)
            elif folder.exists():
                self.plan.kept[folder] = "no record says whose network it is"

    def _take_network(self, network: ModelFolder, *, with_unused: bool) -> None:
        name = network.folder.name
        present = [network.folder / str(number) for number in network.stamps]
        wanted = [folder for folder in present if with_unused or folder in self.plan.called]
        needs = [call for call in self._calls_that_stay() if call.may_need(name)]
        kept = {
            folder: self._why_needed(call)
            for call in needs
            for folder in wanted
            if call.may_need(name, int(folder.name))
        }
        self.plan.kept |= kept
        if wanted == present and not kept and not any(call.model for call in needs):
            self.plan.networks.append(network.folder)
        else:
            self.plan.networks += [f for f in wanted if f in self.plan.called and f not in kept]

    def _take_unused_network(self, model: ModelFolder, version: int | None) -> None:
        for call in self._calls_that_stay():
            if call.may_need(model.folder.name, version):
                raise refusal(
                    f"{model.folder.name} is needed: {self._why_needed(call)}",
                    "a network goes with the last version that calls it",
                )
        self.plan.networks = [_folder_of(model, version)]

    def _calls_that_stay(self) -> Iterator[Dependency]:
        """Yield what pipelines and ensembles call. What hand-written Python calls is unknown."""
        for model in self.models.values():
            if model.folder in self.plan.callers:
                continue
            yield from (
                call for call in model.network_calls if call.caller not in self.plan.callers
            )
            for name, version in model.ensemble_steps:
                newest = max(self.models[name].stamps if name in self.models else (), default=1)
                yield Dependency(model.folder, name, newest if version < 0 else version)

    def _why_needed(self, call: Dependency) -> str:
        caller = call.caller.relative_to(self.repository)
        if call.model is None or call.version is None:
            return f"{caller} is damaged, and may call it"
        return f"{caller} calls it"

    def _check_paths(self) -> None:
        """Refuse what cannot be deleted, or could not be put back as it was."""
        for path in (*(folder.parent for folder in self.plan.folders), *self.plan.paths):
            place = path.relative_to(self.repository)
            if path.is_symlink() and place.parts:
                if len(place.parts) != 2 or path.name not in MAY_BE_LINKS:
                    raise refusal(f"{path} is a link", "replace it with what it leads to")
            elif not (path.is_file() or path.is_dir()) or not str(place).isprintable():
                raise refusal(f"{path} cannot be kept in a backup", "move or delete it first")
            elif path.is_dir() and not os.access(path, os.W_OK | os.R_OK):
                raise refusal(f"{path} cannot be written", "check its permissions")

    def _check_links(self) -> None:
        for link in self._links_into_what_goes():
            if link.name != layout.ARCHIVE or link.parent.parent != self.repository:
                raise refusal(f"{link} is a link into what would go", "make it a copy first")
            self.plan.archive_links.append(link)
        # The first link may get the real file, for which `add` looks only in models of its own.
        ours = {model.folder for model in self.models.values() if model.kind != "other"}
        self.plan.archive_links.sort(key=lambda link: (link.parent not in ours, link))
        archives = tuple(f"/{folder.name}/{layout.ARCHIVE}" for folder in self.plan.folders)
        for name, model in self.models.items():
            if model.config and model.folder not in self.plan.folders:
                path = layout.parameters(model.config).get(layout.ENVIRONMENT, "")
                if path.endswith(archives):
                    raise refusal(
                        f"{name} runs in {path}", "give it a link in its own folder first"
                    )

    def _links_into_what_goes(self) -> Iterator[Path]:
        folders = self.plan.folders
        real = [folder.resolve() for folder in folders]
        for top, subfolders, files in os.walk(self.repository):
            subfolders[:] = [name for name in subfolders if Path(top, name) not in folders]
            for link in filter(Path.is_symlink, (Path(top, n) for n in (*subfolders, *files))):
                first = link.parent / link.readlink()  # which may be a link in its turn
                places = (Path(os.path.realpath(path)) for path in (first.parent, link))
                if any(place.is_relative_to(folder) for place in places for folder in real):
                    yield link


def _folder_of(model: ModelFolder, version: int | None) -> Path:
    if version is None:
        return model.folder
    name, numbers = model.folder.name, list(model.stamps)
    if version not in numbers:
        known = ", ".join(map(str, numbers)) or "none"
        raise MonaiTritonError(f"{name} has no version {version}; it has {known}")
    if numbers == [version]:
        raise refusal(
            f"{name} has no other version, and cannot be served without one",
            "leave out --version to remove the whole model, with its config",
        )
    return model.folder / str(version)


def _holds_export(folder: Path, pipeline: ModelFolder, number: int) -> bool:
    """Whether a network's version has the file that the pipeline's export.json records."""
    if not (export := pipeline.exports.get(number)):
        return False
    if recorded := export.network_file:
        return has_digest(folder / recorded.name, recorded.sha256)
    return any((folder / runtime.file).is_file() for runtime in RUNTIMES.values())


def _is_bytecode(path: Path) -> bool:
    """Triton may write these at any moment, and as another user."""
    if path.name == "__pycache__":
        return all(file.suffix == ".pyc" for file in path.glob("*"))
    return path.parent.name == "__pycache__" and path.suffix == ".pyc"
