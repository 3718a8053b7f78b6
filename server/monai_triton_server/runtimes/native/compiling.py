"""Compile the kernels. The package's build runs this file, so it imports nothing of ours."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMPILER = "ziglang==0.15.2"  # Clang as a wheel, so that an installation needs no compiler
SOURCES = Path(__file__).with_name("kernels")
# The compiler's options for each of torch's names of an instruction set. Unless it is told
# otherwise, Clang splits AVX-512's vectors in two, which halves the speed.
INSTRUCTION_SETS = {
    "AVX2": "-mcpu=x86_64_v3",
    "AVX512": "-mcpu=x86_64_v4+evex512 -mprefer-vector-width=512",
}
_FLAGS = (
    "-target x86_64-linux-gnu.2.17 -O3 -ffp-contract=fast -shared -fPIC -nostdlib -s -Wall -Werror"
)


def library_file(instructions: str) -> Path:
    """Return the library's path. It holds the sources' digest, so a stale one is never loaded."""
    sources = b"".join(
        file.read_bytes() for file in [Path(__file__), *sorted(SOURCES.glob("*.[ch]"))]
    )
    return SOURCES / f"{instructions.lower()}-{hashlib.sha256(sources).hexdigest()[:12]}.so"


def is_compiled() -> bool:
    """Whether there is a library of the present sources for each instruction set."""
    return all(library_file(instructions).exists() for instructions in INSTRUCTION_SETS)


def compile_kernels() -> None:
    """Write those libraries, and delete any of other sources."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}
        for instructions, options in INSTRUCTION_SETS.items():
            partial = SOURCES / "partial.so"
            compiler = [sys.executable, "-m", "ziglang", "cc", *_FLAGS.split(), *options.split()]
            subprocess.run(
                [*compiler, SOURCES / "kernels.c", "-o", partial], env=environment, check=True
            )
            partial.replace(library_file(instructions))
    for stale in set(SOURCES.glob("*.so")) - set(map(library_file, INSTRUCTION_SETS)):
        stale.unlink()
