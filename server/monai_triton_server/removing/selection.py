"""What a `remove` takes and what it keeps, or why it is refused. Nothing is changed here."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.repository import layout
from monai_triton_server.repository.integrity import has_digest
from monai_triton_server.repository.survey import ENDPOINT_TASKS, Dependency, ModelFolder, Survey


def refusal(reason: str, cure: str) -> MonaiTritonError:
    """Return the error for a `remove` that has removed nothing."""
    return MonaiTritonError(f"{reason}, so nothing was removed; {cure}")


class RemovalPlan:
    """The folders that a `remove` concerns. It holds only while the repository stays locked."""

    def __init__(self, repository: Path, models: Survey, name: str, version: int | None) -> None:
        """Choose what goes. Raises if `add` did not write the model, or something else needs it."""
        # A name, also from a record, is only ever looked up here, so that none can act as a path.
        if not (model := models.get(name)):
            known = ", ".join(sorted(models)) or "none"
            raise MonaiTritonError(f"{repository} has no model named {name!r}; it has {known}")
        self.repository, self.models = repository, models
        self.named = self._named(model, version)  # what the user asked for, callers first
        self._check_unneeded(model, version)
        self.folders = list(self.named)  # all that goes, in an order that keeps each state servable
        self.called: list[Path] = []  # the network versions that `named` calls, kept or not
        self.kept: dict[Path, str] = {}  # the network versions that stay, and why
        for call in model.network_calls:
            if call.caller.is_relative_to(self.named[-1]):
                self._find_network(model, call)
        for network in dict.fromkeys(folder.parent.name for folder in self.called):
            self._take_network(models[network], with_unused=version is None)
        self._check_paths()
        # The first link may get the real archive, for which `add` looks only in models of its own.
        ours = {model.folder for model in models.values() if model.kind != "other"}
        self.archive_links = sorted(self._links_in(), key=lambda f: (f.parent not in ours, f))

    def paths(self) -> list[Path]:
        """Return the folders that go, and all that is in them at this moment, parents first."""
        found = (path for folder in self.folders for path in (folder, *sorted(folder.rglob("*"))))
        return [path for path in found if not _is_bytecode(path)]

    def _named(self, model: ModelFolder, version: int | None) -> list[Path]:
        name, numbers = model.folder.name, list(model.stamps)
        if model.kind in ("other", "progress model"):
            raise refusal(f"nothing shows that `add` wrote {model.folder}", "delete it yourself")
        if model.kind == "file endpoint":
            owner = name.rpartition("_")[0]
            if owner in self.models or version is not None:
                raise refusal(f"{name} is a part of {owner}'s file endpoint", f"remove {owner}")
            return self._endpoint_of(owner)
        if version is None:
            return [*self._endpoint_of(name), model.folder]
        if version not in numbers:
            known = ", ".join(map(str, numbers)) or "none"
            raise MonaiTritonError(f"{name} has no version {version}; it has {known}")
        if numbers == [version]:
            cure = "leave out --version to remove the whole model, with its config"
            raise refusal(f"{name} has no other version, and cannot be served without one", cure)
        return [model.folder / str(version)]

    def _endpoint_of(self, pipeline: str) -> list[Path]:
        found = (self.models.get(f"{pipeline}_{task}") for task in ENDPOINT_TASKS)
        return [model.folder for model in found if model and model.kind == "file endpoint"]

    def _check_unneeded(self, model: ModelFolder, version: int | None) -> None:
        """Refuse to break what stays. An ensemble that asks for a pipeline's newest version follows."""
        name = model.folder.name
        for call in self._calls_that_stay() if model.kind == "network" else ():
            if call.may_need(name, version):
                cure = "a network goes with the last version that calls it"
                raise refusal(f"{name} is needed: {self._why_needed(call)}", cure)
        names = {folder.relative_to(self.repository).parts[0] for folder in self.named}
        archives = tuple(f"/{folder.name}/{layout.ARCHIVE}" for folder in self.named)
        for other in sorted(self.models.keys() - names):
            if config := self.models[other].config:
                path = layout.parameters(config).get(layout.ENVIRONMENT, "")
                if path.endswith(archives):
                    raise refusal(f"{other} runs in {path}", "give it a link of its own first")
            for called, wanted in self.models[other].ensemble_steps:
                if called in names and version in (None, wanted):
                    raise refusal(f"{other} calls {called}", "change that ensemble first")

    def _find_network(self, pipeline: ModelFolder, call: Dependency) -> None:
        """Note the network's version that one of the pipeline's versions calls."""
        number = int(call.caller.name)
        name = call.model or next(iter(pipeline.networks), f"{pipeline.folder.name}_network")
        # A damaged record hides which version a stage calls, and that may be another model's.
        if not (network := self.models.get(name)) or (call.is_stage and not call.version):
            return
        folder, is_ours = network.folder / str(call.version or number), network.kind == "network"
        if not call.model:  # a damaged pipeline.json names no network, so the digest must tell
            file = pipeline.exports[number].network_file if number in pipeline.exports else None
            is_ours = bool(file and has_digest(folder / file.name, file.sha256))
        if is_ours:
            self.called.append(folder)
        elif folder.exists():
            self.kept[folder] = "nothing shows that `add` wrote it for this model"

    def _take_network(self, network: ModelFolder, *, with_unused: bool) -> None:
        name = network.folder.name
        present = [network.folder / str(number) for number in network.stamps]
        wanted = [folder for folder in present if with_unused or folder in self.called]
        needs = [call for call in self._calls_that_stay() if call.may_need(name)]
        kept = {
            folder: self._why_needed(call)
            for call, folder in itertools.product(needs, wanted)
            if call.may_need(name, int(folder.name))
        }
        self.kept |= kept
        if wanted == present and not kept and not any(call.model for call in needs):
            self.folders.append(network.folder)
        else:
            self.folders += [f for f in wanted if f in self.called and f not in kept]

    def _calls_that_stay(self) -> Iterator[Dependency]:
        """Yield what pipelines and ensembles call. What hand-written Python calls is unknown."""
        for model in (model for model in self.models.values() if model.folder not in self.named):
            yield from (call for call in model.network_calls if call.caller not in self.named)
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
        for path in (*(folder.parent for folder in self.folders), *self.paths()):
            place = path.relative_to(self.repository)
            if path.is_symlink() and place.parts:  # a config's or an archive's link may go
                if place.parts[1:] not in ((layout.CONFIG,), (layout.ARCHIVE,)):
                    raise refusal(f"{path} is a link", "replace it with what it leads to")
            elif not (path.is_file() or path.is_dir()) or not str(place).isprintable():
                raise refusal(f"{path} cannot be kept in a backup", "move or delete it first")
            elif path.is_dir() and not os.access(path, os.W_OK | os.R_OK):
                raise refusal(f"{path} cannot be written", "check its permissions")

    def _links_in(self) -> Iterator[Path]:
        """Yield the links to monai.tar.gz that lead into what goes, and refuse any other such link."""
        real = [folder.resolve() for folder in self.folders]
        for top, subfolders, files in os.walk(self.repository):
            subfolders[:] = [name for name in subfolders if Path(top, name) not in self.folders]
            for link in filter(Path.is_symlink, (Path(top, n) for n in (*subfolders, *files))):
                first = link.parent / link.readlink()  # which may be a link in its turn
                places = (Path(os.path.realpath(path)) for path in (first.parent, link))
                if any(place.is_relative_to(folder) for place in places for folder in real):
                    if link.name != layout.ARCHIVE or link.parent.parent != self.repository:
                        reason = f"{link} is a link into what would go"
                        raise refusal(reason, "make it a copy first")
                    yield link


def _is_bytecode(path: Path) -> bool:
    """Triton may write these at any moment, and as another user."""
    if path.name == "__pycache__":
        return all(file.suffix == ".pyc" for file in path.glob("*"))
    return path.parent.name == "__pycache__" and path.suffix == ".pyc"
