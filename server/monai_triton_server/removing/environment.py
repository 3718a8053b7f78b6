"""Keep monai.tar.gz, whose one real file lies in some model's folder, for the models that stay."""

import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from monai_triton_server.messages import Say
from monai_triton_server.repository import layout
from monai_triton_server.repository.transaction import temporary_name


def hand_over(links: Sequence[Path], leaving: Collection[Path], say: Say) -> None:
    """Make these links to the archive do without the folders that are leaving.

    The first link takes the real file's place. Each change is one rename, so that every model has
    its archive at every moment.
    """
    doomed, moved_to = {folder.resolve() for folder in leaving}, dict[Path, Path]()
    for link in filter(Path.exists, links):
        real = link.resolve()
        if real.parent in doomed and real not in moved_to:
            staged = link.with_name(temporary_name())
            try:
                staged.hardlink_to(real)
            except OSError:  # not every file system has hard links
                shutil.copy2(real, staged)
            staged.replace(link)
            moved_to[real] = link.resolve()
            say(f"Moved {layout.ARCHIVE} to {link.parent.name}.")
        else:
            _replace_with_link(link, moved_to.get(real, real))
    for old, new in moved_to.items():  # so that the backup gets a link, and not gigabytes
        if old.name == layout.ARCHIVE:
            _replace_with_link(old, new)


def _replace_with_link(file: Path, target: Path) -> None:
    staged = file.with_name(temporary_name())
    staged.symlink_to(os.path.relpath(target, file.parent.resolve()))
    staged.replace(file)
