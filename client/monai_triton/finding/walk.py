"""Walking folders and expanding globs without following a loop of links, and `--exclude`."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath


def walk(
    root: Path,
    seen: set[str],
    enter: Callable[[Path], bool],
    failed: Callable[[OSError], None] | None = None,
) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with its files' names, unless its real path is already in `seen`."""
    for top, subfolders, names in os.walk(root, onerror=failed, followlinks=True):
        if (real := os.path.realpath(top)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        yield Path(top), sorted(names)
        subfolders[:] = [name for name in sorted(subfolders) if enter(Path(top, name))]


def expand(text: str) -> list[Path]:
    """Return the paths that a glob matches, or nothing if the text is itself a path."""
    return [] if os.path.lexists(text) else [Path(match) for match in sorted(set(_matches(text)))]


def _matches(pattern: str) -> Iterator[str]:
    """Expand `**` here, since `glob` would follow a loop of links for hours."""
    parts = PurePath(pattern).parts
    if "**" not in parts:
        yield from glob.iglob(pattern)
        return
    at, seen = parts.index("**"), set[str]()
    for top in glob.iglob(os.path.join(PurePath(*parts[:at]), "")):
        for folder, _ in walk(Path(top), seen, lambda f: f.name[0] != "."):
            yield from _matches(os.path.join(glob.escape(str(folder)), *parts[at + 1 :] or "*"))


class Exclusions:
    """The globs of `--exclude`. Each matches the end of a path, so it applies at any depth."""

    def __init__(self, globs: Sequence[str], given: Sequence[Path]) -> None:
        self._globs = {text: text.removeprefix("**/") for text in globs}
        self.unused = set(globs)
        # Folders above all the given paths are not matched, or everything would be excluded.
        tops = {os.path.dirname(os.path.abspath(path)) for path in given}
        self._top = len(PurePath(os.path.commonpath(tops)).parts) if globs and tops else 0

    def match(self, path: Path) -> bool:
        """Return whether the path, or a folder above it, is excluded."""
        if not self._globs:
            return False
        whole = PurePath(os.path.abspath(path))
        places = [whole, *(folder for folder in whole.parents if len(folder.parts) > self._top)]
        used = {t for t, pattern in self._globs.items() if any(p.match(pattern) for p in places)}
        self.unused -= used
        return bool(used)
