"""What a `remove` takes and what it keeps, or why it is refused. Nothing is changed here."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from monai_triton.core.digests import current_digest
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.repository import layout
from monai_triton_server.repository.files import versions
from monai_triton_server.repository.integrity import short
from monai_triton_server.repository.removed import Removed
from monai_triton_server.tidying import written
from monai_triton_server.tidying.calls import (
    calls_in,
    config_of,
    export_of,
    folders_in,
    holds_pipeline,
)


@dataclass
class RemovalPlan:
    """It holds only for as long as the repository stays locked."""

    callers: list[Path] = field(default_factory=list)  # models or a version, in the order to go
    networks: list[Path] = field(default_factory=list)  # models or versions, which go after them
    kept: dict[Path, str] = field(default_factory=dict)  # networks that stay, and why
    exported: set[Path] = field(
        default_factory=set
    )  # network files that `add` is known to have made
    archive_links: list[Path] = field(default_factory=list)  # that lead into what goes

    @property
    def folders(self) -> list[Path]:
        """All that goes, in an order in which each state can be served."""
        return [*self.callers, *self.networks]


def select(repository: Path, name: str, version: int | None, removed: Removed) -> RemovalPlan:
    """Raises unless all that has to go is what `add` wrote, and nothing else needs it."""
    return _Selector(repository, removed).select(name, version)


def _refusal(reason: str, cure: str) -> MonaiTritonError:
    return MonaiTritonError(f"{reason}, so nothing was removed; {cure}")


class _Selector:
    def __init__(self, repository: Path, removed: Removed) -> None:
        self.repository, self.removed = repository, removed
        # Names, a record's too, are only ever looked up here, so that none can act as a path.
        self.models = {folder.name: folder for folder in folders_in(repository)}
        self.calls = calls_in(repository)
        files = (file for model in self.models.values() for file in model.glob("*/model.*"))
        known = (file for file in files if short(file) in removed.networks and file.is_file())
        exported = {f for f in known if current_digest(f) == removed.networks[short(f)]}
        self.chosen = RemovalPlan(exported=exported)

    def select(self, name: str, version: int | None) -> RemovalPlan:
        if name not in self.models:
            known = ", ".join(self.models) or "none"
            raise MonaiTritonError(f"{self.repository} has no model named {name!r}; it has {known}")
        model = self.models[name]
        if holds_pipeline(model):
            self._take_pipeline(model, version)
        elif pipeline := written.endpoints_pipeline(model):
            self._take_endpoint(model, pipeline, version)
        else:
            self._take_unused_network(model, version)
        self._check_files()
        self._check_links()
        return self.chosen

    def _folder(self, model: Path, version: int | None) -> Path:
        if version is None:
            return model
        if version not in (numbers := versions(model)):
            known = ", ".join(map(str, numbers)) or "none"
            raise MonaiTritonError(f"{model.name} has no version {version}; it has {known}")
        if numbers == [version]:
            raise _refusal(
                f"{model.name} has no other version, and cannot be served without one",
                "leave out --version to remove the whole model, with its config",
            )
        return model / str(version)

    def _take_pipeline(self, model: Path, version: int | None) -> None:
        folder = self._folder(model, version)
        endpoint = written.endpoint_of(model)
        self.chosen.callers = [*endpoint, folder] if version is None else [folder]
        own = [call for call in self.calls if call.caller.is_relative_to(folder)]
        # A damaged pipeline.json names no network, but its sibling versions and the default do.
        siblings = (call.model for call in self.calls if call.caller.parent == model)
        likely = {*filter(None, siblings), f"{model.name}_network"}
        self.calls = [
            call for call in self.calls if call not in own and call.caller not in endpoint
        ]
        self._check_uncalled(version)
        used: dict[Path, set[int]] = {}
        for call in own:
            for name in sorted(({call.model} if call.model else likely) & self.models.keys()):
                network, number = self.models[name], call.version or int(call.caller.name)
                export = export_of(call.caller)
                files = written.exported_files(network / str(number), export) if export else []
                if call.model or files:
                    self.chosen.exported.update(files)
                    used.setdefault(network, set()).add(number)
                elif (unclaimed := network / str(number)).exists():
                    self.chosen.kept[unclaimed] = "no record says whose network it is"
        for network, numbers in used.items():
            self._take_network(network, numbers, with_unused=version is None)

    def _take_endpoint(self, model: Path, pipeline: str, version: int | None) -> None:
        if pipeline in self.models or version is not None:
            raise _refusal(
                f"{model.name} is a part of {pipeline}'s file endpoint", f"it goes with {pipeline}"
            )
        self.chosen.callers = written.endpoint_of(model.with_name(pipeline))
        self._check_uncalled(None)

    def _check_uncalled(self, version: int | None) -> None:
        """A hand-written ensemble would break. One that asks for the newest version follows."""
        names = {folder.relative_to(self.repository).parts[0] for folder in self.chosen.callers}
        for name, model in self.models.items():
            config = None if model in self.chosen.callers else config_of(model)
            for step in config.ensemble_scheduling.step if config else ():
                if step.model_name in names and version in (None, step.model_version):
                    raise _refusal(f"{name} calls {step.model_name}", "change that ensemble first")

    def _take_network(self, network: Path, used: set[int], *, with_unused: bool) -> None:
        present = set(versions(network))
        needs = [call for call in self.calls if call.may_need(network.name)]
        kept = {
            network / str(number): call.told(self.repository)
            for call in needs
            for number in (present if with_unused else used & present)
            if call.may_need(network.name, number)
        }
        named = any(call.model for call in needs)
        if not kept and not named and (with_unused or present <= used):
            self.chosen.networks.append(network)
            return
        self.chosen.kept |= kept
        folders = (network / str(number) for number in sorted(used & present))
        self.chosen.networks += [folder for folder in folders if folder not in kept]

    def _take_unused_network(self, model: Path, version: int | None) -> None:
        ours = any(file.parents[1] == model for file in self.chosen.exported)
        for call in self.calls:
            if call.may_need(model.name, version) and (call.model or ours):
                raise _refusal(
                    f"{model.name} is needed: {call.told(self.repository)}",
                    "a network goes with the last version that calls it",
                )
        if not ours:
            raise _refusal(f"nothing shows that `add` wrote {model}", "delete it yourself")
        self.chosen.networks = [self._folder(model, version)]

    def _check_files(self) -> None:
        strangers: list[Path] = []
        for folder in self.chosen.folders:
            model = self.repository / folder.relative_to(self.repository).parts[0]
            if model.is_symlink():
                raise _refusal(f"{model} is a link", "name the repository that it leads into")
            if folder == model:
                strangers += written.strangers_in_model(folder, self.chosen.exported)
            else:
                strangers += written.strangers_in_version(folder, self.chosen.exported)
            for place in (folder.parent, folder, *(folder / str(v) for v in versions(folder))):
                if not os.access(place, os.W_OK):
                    raise _refusal(f"{place} cannot be written", "check its permissions")
        if strangers:
            raise _refusal(
                f"nothing shows that `add` wrote {', '.join(map(str, strangers))}",
                "move or delete that first",
            )

    def _check_links(self) -> None:
        for link in written.links_into(self.chosen.folders, self.repository):
            if link.name != layout.ARCHIVE or link.parent.parent != self.repository:
                raise _refusal(f"{link} is a link into what would go", "make it a copy first")
            self.chosen.archive_links.append(link)
        archives = tuple(f"/{folder.name}/{layout.ARCHIVE}" for folder in self.chosen.folders)
        for name, model in self.models.items():
            config = None if model in self.chosen.folders else config_of(model)
            path = layout.parameters(config).get(layout.ENVIRONMENT, "") if config else ""
            if path.endswith(archives):
                raise _refusal(f"{name} runs in {path}", "give it a link in its own folder first")
