"""Keep monai.tar.gz, whose one real file lies in some model's folder, for the models that stay."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from monai_triton_server.messages import Say
from monai_triton_server.repository import layout
from monai_triton_server.repository.transaction import temporary_name


def hand_over(links: Collection[Path], leaving: Collection[Path], say: Say) -> None:
    """Make these links to the archive do without the folders that are leaving.

    Each is replaced at once, so all of them lead to the archive at every moment.
    """
    doomed, heirs = {folder.resolve() for folder in leaving}, dict[Path, Path]()
    # One of our own models first, since `add` looks for the file only there.
    for link in sorted(links, key=lambda link: (not layout.runs_our_code(link.parent), link)):
        if not link.exists():
            continue
        real, staged = link.resolve(), link.with_name(temporary_name())
        if real.parent in doomed and real not in heirs:
            try:
                staged.hardlink_to(real)
            except OSError:  # not every file system has hard links
                shutil.copy2(real, staged)
            staged.replace(link)
            heirs[real] = link.resolve()
            say(f"Moved {layout.ARCHIVE} to {link.parent.name}.")
        else:
            staged.symlink_to(os.path.relpath(heirs.get(real, real), link.parent.resolve()))
            staged.replace(link)
