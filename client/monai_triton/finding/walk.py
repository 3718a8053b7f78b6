"""Folders and globs, walked once whatever links they hold, and what `--exclude` leaves out."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath


def walk(
    root: Path,
    seen: set[str],
    enter: Callable[[Path], bool],
    failed: Callable[[Path, OSError], None],
) -> Iterator[tuple[Path, list[str]]]:
    """Each folder whose real path is not yet in `seen`, with the names of all but its folders."""
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as entries:
                kinds = {entry.name: _is_folder(entry) for entry in entries}
        except OSError as error:
            failed(folder, error)
            continue
        names = sorted(kinds)
        yield folder, [name for name in names if not kinds[name]]
        waiting += reversed([folder / n for n in names if kinds[n] and enter(folder / n)])


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads back to itself
        return False


def expand(text: str) -> list[Path]:
    """What a glob matches. Nothing, if the text is a path itself."""
    return [] if os.path.lexists(text) else [Path(match) for match in sorted(set(_matches(text)))]


def _matches(pattern: str) -> Iterator[str]:
    """`glob` itself would follow a loop of links under `**` for hours."""
    parts = PurePath(pattern).parts
    if "**" not in parts:
        yield from glob.iglob(pattern)
        return
    at, seen = parts.index("**"), set[str]()
    for top in glob.iglob(os.path.join(PurePath(*parts[:at]), "")):
        for folder, _ in walk(Path(top), seen, lambda f: f.name[0] != ".", lambda *_: None):
            yield from _matches(os.path.join(glob.escape(str(folder)), *parts[at + 1 :] or "*"))


class Exclusions:
    """A glob matches the end of a path, so `*_seg.nii.gz` and `labels` match at any depth."""

    def __init__(self, globs: Sequence[str], given: Sequence[Path]) -> None:
        self._globs = {text: text.removeprefix("**/") for text in globs}
        self.unused = set(globs)
        # What lies above all that was given is not the user's to exclude.
        tops = {os.path.dirname(os.path.abspath(path)) for path in given}
        self._top = len(PurePath(os.path.commonpath(tops)).parts) if globs and tops else 0

    def match(self, path: Path) -> bool:
        """Whether the path, or a folder above it, is excluded."""
        if not self._globs:
            return False
        whole = PurePath(os.path.abspath(path))
        places = [whole, *(folder for folder in whole.parents if len(folder.parts) > self._top)]
        used = {t for t, pattern in self._globs.items() if any(p.match(pattern) for p in places)}
        self.unused -= used
        return bool(used)
