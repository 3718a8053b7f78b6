"""Who may read a result: nobody who could not read its scans."""

import contextlib
import os
import stat
from collections.abc import Iterable
from functools import cache
from pathlib import Path

OPEN, _WITH_GROUP, PRIVATE = 0o777, 0o770, 0o700
_READ, _ENTER = 0o4, 0o1


def allowed_mode(scans: Iterable[Path], target: Path) -> int:
    """Return the most that `target` may allow, as a folder's mode. The umask still applies."""
    if os.name != "posix":
        return OPEN
    target = Path(os.path.realpath(target))
    # Whoever reaches the results has passed these already.
    above = {folder for folder in (target, *target.parents) if os.path.isdir(folder)}
    nearest = max(above, key=lambda folder: len(folder.parts)).stat()
    group = nearest.st_gid if nearest.st_mode & stat.S_ISGID else os.getegid()

    @cache
    def through(folder: Path) -> int:
        return (
            OPEN if folder in above else _mode_for(folder, _ENTER, group) & through(folder.parent)
        )

    mode = OPEN
    for scan in scans:
        try:
            real = Path(os.path.realpath(scan))
            mode &= _mode_for(real, _READ, group) & through(real.parent)
        except (FileNotFoundError, ValueError):  # it is no file, so nothing is read from it
            continue
        except OSError:
            mode = PRIVATE
        if mode == PRIVATE:
            break
    return mode


def _mode_for(path: Path, right: int, group: int) -> int:
    """Return a mode that lets in the results' group and others only if they have this right."""
    status = path.stat()
    # An ACL may shut anybody out, and the group's bits then mean something else.
    if not status.st_mode >> 3 & right or _has_acl(path):
        return PRIVATE
    if status.st_mode & right:
        return OPEN
    return _WITH_GROUP if status.st_gid == group else PRIVATE


def _has_acl(path: Path) -> bool:
    with contextlib.suppress(OSError, AttributeError):
        return "system.posix_acl_access" in os.listxattr(path)
    return False
