"""The hidden commands that deploy/serve.sh calls. They need only the client's libraries."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from monai_triton_server.cli.options import Repository


def cuda_pool(
    repository: Repository,
    gpus: Annotated[int, typer.Option(help="How many GPUs the server sees.")],
    size: Annotated[int | None, typer.Option(min=1, help="Default: from the models.")] = None,
    every_gpu: Annotated[bool, typer.Option("--every-gpu", help="Also the unused.")] = False,
) -> None:
    """Print the flags that size each GPU's memory pool, one to a line."""
    from monai_triton_server.repository.cuda_pool import pool_bytes, pool_flags, used_gpus

    used = range(gpus) if every_gpu else used_gpus(repository, gpus)
    print(*pool_flags(used, size or pool_bytes(repository)), sep="\n")


def triton_program(program: Path) -> None:
    """Print the path to start in place of this `tritonserver`."""
    from monai_triton_server.embedded.form_bodies import blind_to_forms

    print(blind_to_forms(program, Path(tempfile.mkdtemp(prefix="monai-triton-server-"))))
