"""`restore`: put back what a `remove` took. It adds folders, and never replaces a file."""

import contextlib
import os
import shutil
import tarfile
from functools import partial
from pathlib import Path

from google.protobuf.text_format import ParseError

from monai_triton.core.errors import MonaiTritonError, cause_of
from monai_triton_server.messages import Say
from monai_triton_server.plan.steps import any_axis_order
from monai_triton_server.plan.stored import PipelineSpec
from monai_triton_server.removing.backup import check_backup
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
            restoration = _Restoration(stack.enter_context(tarfile.open(file, "r:")), repository)
        except (MonaiTritonError, OSError, tarfile.TarError, KeyError, ParseError) as error:
            cause = f"{file} cannot be used ({cause_of(error)})"
            raise _refusal(cause, "give a whole backup that `remove` wrote") from error
        with locked(repository):
            restored = restoration.run()
    for folder in restored:
        say(f"Restored {repository / folder}.")
    say(f"All of {file} is in the repository, so you may delete that file.")


def _refusal(reason: str, cure: str) -> MonaiTritonError:
    return MonaiTritonError(f"{reason}, so nothing was restored; {cure}")


class _Restoration:
    def __init__(self, tar: tarfile.TarFile, repository: Path) -> None:
        self.tar, self.manifest, self.repository = tar, check_backup(tar), repository
        self.old_configs = {n: layout.parse_config(t) for n, t in self.manifest.configs.items()}
        self.changes = Transaction(repository)

    def run(self) -> list[str]:
        """Returns the folders that were missing. Each comes after those that it calls."""
        models = survey(self.repository, every_folder=True)
        missing = list(filter(self._is_missing, reversed(self.manifest.folders)))
        for name, digest in self.manifest.kept_networks.items():
            if missing and not has_digest(self.repository / name, digest):
                raise _refusal(f"the network {name} is gone or has changed", _LATER_FIRST)
        for name, version in (folder.split("/") for folder in missing if "/" in folder):
            if name not in models:
                raise _refusal(f"{self.repository / name} is gone", _LATER_FIRST)
            if name in self.old_configs:
                self._rejoin(models[name], int(version))
        for folder in missing:
            self._put_folder(folder, find_archive(models))
        self.changes.commit()
        return missing

    def _names_in(self, folder: str) -> list[str]:
        return sorted(name for name in self.manifest.contents if Path(name).is_relative_to(folder))

    def _is_missing(self, folder: str) -> bool:
        """False if the folder is back already. Raises if another has taken its place."""
        if not os.path.lexists(self.repository / folder):
            return True
        for name in self._names_in(folder):
            path, digest = self.repository / name, self.manifest.contents[name]
            if not (has_digest(path, digest) if digest else os.path.lexists(path)):
                raise _refusal(
                    f"{self.repository / folder} exists, and {name} there is not the backup's",
                    "remove what has taken its place, or restore into another --repository",
                )
        return False

    def _rejoin(self, model: ModelFolder, version: int) -> None:
        """Check that a version still suits its model's config, and put it back on the card."""
        name, old, spec = model.folder.name, self.old_configs[model.folder.name], None
        if not model.config:
            raise _refusal(f"{name} cannot be served: {model.fault}", "mend that first")
        if layout.signature(model.config) != layout.signature(old):
            cause = f"{name} has another signature now (tensors, channels or runtime)"
            raise _refusal(cause, "remove it, and restore the backup of the earlier model first")
        if layout.warmup_inputs(model.config) not in ([], layout.warmup_inputs(old)):
            cause = f"the warm-up of {name} has changed, and may fail version {version}"
            raise _refusal(cause, f"delete the warm-up {layout.WARMUP!r} from its config")
        with contextlib.suppress(KeyError, MonaiTritonError):  # it may be missing or damaged
            if stream := self.tar.extractfile(f"{name}/{version}/{PIPELINE}"):
                spec = PipelineSpec.parse(stream.read(), PIPELINE)
        lets_permute = layout.parameters(model.config).get("any_axis_order") == "true"
        if card.change_version(model, version, spec, card.listed_versions(old).get(version)):
            self.changes.put_config(model.folder, model.config)
        elif lets_permute and spec and not any_axis_order(spec):
            cause = f"version {version} does not reorient, and {name}'s config cannot be changed"
            raise _refusal(cause, 'set any_axis_order to "false" in that config')

    def _put_folder(self, folder: str, archive: Path | None) -> None:
        contents: dict[str, Content | None] = {}
        links, permissions = {}, {}
        for member in map(self.tar.getmember, self._names_in(folder)):
            name, target = os.path.relpath(member.name, folder), Path(member.linkname)
            if member.issym():  # the real monai.tar.gz may have moved to another model since
                is_shared = target == layout.link_to(target)
                links[name] = layout.link_to(archive) if archive and is_shared else target
            else:
                stream = self.tar.extractfile(member)  # None for a folder
                contents[name] = partial(shutil.copyfileobj, stream) if stream else None
                permissions[name] = Permissions(member.mode, member.uid, member.gid)
        self.changes.put_folder(self.repository / folder, contents, links, permissions)
