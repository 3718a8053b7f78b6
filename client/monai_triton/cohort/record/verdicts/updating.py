"""Change a file that other machines change too, with no lock, so that no change is ever lost.

A writer makes an empty draft, deletes every other draft of that file, and only then reads the file.
It fills its draft and renames it into place. That fails if another writer has begun meanwhile, and
then it starts over. So nobody waits for a killed process, and a suspended one can overwrite nothing
when it wakes. A file lock may be local to a node, and a lease lets a suspended process go on.
"""

import contextlib
import errno
import os
import random
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from monai_triton.cohort.record.folder.presence import make_like_parent
from monai_triton.core.atomic import PARTIAL_PREFIX
from monai_triton.core.digests import sha256

_OVERTAKEN = (errno.ENOENT, errno.ESTALE)
_LONGEST_WAITS_S = [min(0.02 * 2**attempt, 2.0) for attempt in range(30)]


def update(file: Path, change: Callable[[bytes], bytes | None], mode: int) -> None:
    """Replace a file's content by `change` of it, unless that is None. A missing file is empty.

    `change` may be called again, even with its own result: NFS can report a rename that it has made
    as failed. `mode` holds whatever the umask is, since the other writers must read the file.
    """
    with contextlib.suppress(FileExistsError):
        make_like_parent(file.parent)
    for longest_s in _LONGEST_WAITS_S:
        try:
            return _attempt(file, change, mode)
        except OSError as error:
            if error.errno not in _OVERTAKEN or not file.parent.is_dir():
                raise
        time.sleep(random.uniform(0, longest_s))
    return _attempt(file, change, mode)


def _attempt(file: Path, change: Callable[[bytes], bytes | None], mode: int) -> None:
    prefix = f"{PARTIAL_PREFIX}{sha256(os.fsencode(file.name))[:12]}-"
    draft = file.with_name(prefix + secrets.token_hex(8))
    try:
        draft.touch(mode)
        for name in os.listdir(file.parent):
            if name.startswith(prefix) and name != draft.name:
                file.with_name(name).unlink(missing_ok=True)
        os.scandir(file.parent).close()  # makes NFS check what it remembers of the names in it
        if (content := change(file.read_bytes() if file.exists() else b"")) is not None:
            with draft.open("r+b") as stream:  # which does not make a deleted draft anew
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            with contextlib.suppress(OSError):  # as on a disk that has no modes
                draft.chmod(mode)
            draft.replace(file)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
