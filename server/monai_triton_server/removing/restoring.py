"""`restore`: put back what a `remove` took. It adds folders, and never replaces a file."""

import contextlib
import copy
import os
import tarfile
from functools import partial
from pathlib import Path

from google.protobuf.text_format import ParseError

from monai_triton.core.errors import MonaiTritonError, cause_of
from monai_triton_server.messages import Say
from monai_triton_server.plan.stored import PipelineSpec
from monai_triton_server.removing.backup import Backup
from monai_triton_server.repository import card, layout
from monai_triton_server.repository.files import PIPELINE
from monai_triton_server.repository.integrity import has_digest
from monai_triton_server.repository.survey import ModelFolder, find_archive, survey
from monai_triton_server.repository.transaction import Content, Permissions, Transaction, locked

_LATER_FIRST = "if a later `remove` took it, restore that backup first"


def restore(file: Path, repository: Path, say: Say) -> None:
    """Restore all of a backup, or nothing. The backup stays."""
    with contextlib.ExitStack() as stack:
        try:
            backup = Backup(stack.enter_context(tarfile.open(file, "r:")))
            configs = {n: layout.parse_config(text) for n, text in backup.manifest.configs.items()}
        except (MonaiTritonError, OSError, tarfile.TarError, KeyError, ParseError) as error:
            cause = f"{file} cannot be used ({cause_of(error)})"
            raise _refusal(cause, "give a whole backup that `remove` wrote") from error
        with locked(repository):
            restored = _Restoration(backup, configs, repository).run()
    for folder in restored:
        say(f"Restored {repository / folder}.")
    say(f"All of {file} is in the repository, so you may delete that file.")


def _refusal(reason: str, cure: str) -> MonaiTritonError:
    return MonaiTritonError(f"{reason}, so nothing was restored; {cure}")


class _Restoration:
    def __init__(
        self, backup: Backup, old_configs: dict[str, layout.ModelConfig], repository: Path
    ) -> None:
        self.backup, self.old_configs, self.repository = backup, old_configs, repository
        self.models = survey(repository, every_folder=True)
        self.changes = Transaction(repository)

    def run(self) -> list[str]:
        """Returns the folders that were missing. Each comes after those that it calls."""
        manifest = self.backup.manifest
        missing = [folder for folder in reversed(manifest.folders) if self._is_missing(folder)]
        for name, digest in manifest.kept_networks.items():
            if missing and not has_digest(self.repository / name, digest):
                raise _refusal(f"the network {name} is gone or has changed", _LATER_FIRST)
        for folder in missing:
            name, _, version = folder.partition("/")
            if version:
                self._rejoin(name, int(version))
        for folder in missing:
            self._put_folder(folder)
        self.changes.commit()
        return missing

    def _is_missing(self, folder: str) -> bool:
        """False if the folder is back already. Raises if another has taken its place."""
        if not os.path.lexists(self.repository / folder):
            return True
        for member in self.backup.members_in(folder):
            path, digest = self.repository / member.name, self.backup.manifest.contents[member.name]
            if not (has_digest(path, digest) if digest else os.path.lexists(path)):
                raise _refusal(
                    f"{self.repository / folder} exists, and {member.name} there is not the backup's",
                    "remove what has taken its place, or restore into another --repository",
                )
        return False

    def _rejoin(self, name: str, version: int) -> None:
        """Check that a version still suits its model's config, and put it back on the card."""
        if not (model := self.models.get(name)):
            raise _refusal(f"{self.repository / name} is gone", _LATER_FIRST)
        if not (old := self.old_configs.get(name)):
            return
        if not model.config:
            raise _refusal(f"{name} cannot be served: {model.fault}", "mend that first")
        if layout.signature(model.config) != layout.signature(old):
            cause = f"{name} has another signature now (tensors, channels or runtime)"
            raise _refusal(cause, "remove it, and restore the backup of the earlier model first")
        if layout.warmup_inputs(model.config) not in ([], layout.warmup_inputs(old)):
            cause = f"the warm-up of {name} has changed, and may fail version {version}"
            raise _refusal(cause, f"delete the warm-up {layout.WARMUP!r} from its config")
        if layout.is_pipeline(old):
            self._put_on_card(model, version, old)

    def _put_on_card(self, model: ModelFolder, version: int, old: layout.ModelConfig) -> None:
        name, config, spec = model.folder.name, copy.deepcopy(model.config), None
        with contextlib.suppress(KeyError, MonaiTritonError):  # it may be damaged
            content = self.backup.open(f"{name}/{version}/{PIPELINE}").read()
            spec = PipelineSpec.parse(content, PIPELINE)
        card.change_version(config, model, version, spec, card.listed_versions(old).get(version))
        if layout.may_update(model.folder):
            self.changes.put_config(model.folder, config)
        elif card.takes_any_order(model.config) and not card.takes_any_order(config):
            cause = f"version {version} does not reorient, and {name}'s config cannot be changed"
            raise _refusal(cause, 'set any_axis_order to "false" in that config')

    def _put_folder(self, folder: str) -> None:
        contents: dict[str, Content | None] = {}
        links, permissions = {}, {}
        for member in self.backup.members_in(folder):
            name = os.path.relpath(member.name, folder)
            if member.issym():
                links[name] = self._link_target(member)
            else:
                contents[name] = None if member.isdir() else partial(self.backup.copy, member.name)
                permissions[name] = Permissions(member.mode, member.uid, member.gid)
        self.changes.put_folder(self.repository / folder, contents, links, permissions)

    def _link_target(self, link: tarfile.TarInfo) -> Path:
        """The real monai.tar.gz may have moved to another model since the backup was made."""
        target, archive = Path(link.linkname), find_archive(self.models)
        is_shared = target == layout.link_to(target)
        return layout.link_to(archive) if archive and is_shared else target
