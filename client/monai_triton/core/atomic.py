"""Files that appear whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from monai_triton.core.errors import OutputError

PARTIAL_PREFIX = ".partial-"


@contextlib.contextmanager
def atomic_write(target: Path, suffix: str = "") -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces the target if the block ends well."""
    partial = target.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(6)}{suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OutputError.of(target, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_bytes(target: Path, content: bytes, mode: int = 0o666) -> None:
    """Replace the file with this content, or leave it as it was. `mode` limits its permissions."""
    with atomic_write(target) as partial:
        partial.touch(mode & 0o666)
        partial.write_bytes(content)


def copy(source: Path, target: Path) -> None:
    """Replace the target with a copy of the source, or leave the target as it was."""
    with atomic_write(target) as partial:
        shutil.copyfile(source, partial)
