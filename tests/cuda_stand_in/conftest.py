import contextlib
import os
import sysconfig
import venv
from unittest import mock

import pytest

from tests.support import ROOT, run, serving, tool

HERE = ROOT / "tests/cuda_stand_in"


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """A virtual environment's `bin`, with our code and libraries. Triton's models run in it too."""
    top = tmp_path_factory.mktemp("stand_in")
    library = ("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", top / "libcuda.so.1")
    run(tool("gcc"), "-Wall", "-Werror", HERE / "libcuda.c", *library)
    (top / "torch_on_it.py").symlink_to(HERE / "torch_on_it.py")
    venv.create(top / "venv", symlinks=True)
    (packages,) = top.glob("venv/lib/*/site-packages")
    folders = (top, ROOT / "client", ROOT / "server", sysconfig.get_path("purelib"))
    hook = "import torch_on_it; torch_on_it.when_torch_is_imported()"
    (packages / "stand_in.pth").write_text("".join(f"{line}\n" for line in (*folders, hook)))
    (command := top / "venv/bin/monai-triton-server").write_text(
        f"#!{top}/venv/bin/python\nfrom monai_triton_server.cli import main; main()"
    )
    command.chmod(0o755)
    return command.parent


@pytest.fixture(scope="session")
def with_gpus(programs):
    """The variables of a machine whose GPUs have so many MiB free."""

    def variables(*free_mib, log=os.devnull, **more):
        return {
            "LD_PRELOAD": str(programs.parents[1] / "libcuda.so.1"),
            "STAND_IN_GPUS": ",".join(map(str, free_mib)),
            "STAND_IN_LOG": str(log),
            **more,
        }

    return variables


@pytest.fixture(scope="session")
def serving_on(programs):
    """`monai-triton-server serve`, with those variables."""

    @contextlib.contextmanager
    def started(repository, variables):
        with contextlib.ExitStack() as stack:
            with (
                mock.patch.dict(os.environ, variables),
                mock.patch("benchmarks.serve.BIN", programs),
            ):
                os.environ.pop("CUDA_VISIBLE_DEVICES", None)
                server = stack.enter_context(serving(repository))
            yield server

    return started
