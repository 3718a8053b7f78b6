"""A program that runs a bundle by MONAI's own workflow. It imports nothing of this package.

It runs in a folder that has its task under `.job`, and gets its results. Beside the files that the
bundle saves, it writes `scores.npz`: a sample of what the networks gave, and the final output.
"""

import functools
import itertools
import json
import math
import operator
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

_MOST_SCORES = 2**21
_WRITING = os.O_WRONLY | os.O_RDWR
# Python's audit events that change files. The first argument is a path, as is a rename's second.
_CHANGES = ("open", "os.remove", "os.rmdir", "os.rename", "os.truncate", "shutil.rmtree")


def main(job: dict[str, Any]) -> None:
    """Run the job that `reference.py` wrote."""
    sys.path[:1] = job["paths"]  # in place of this file's folder
    import numpy as np
    from monai.bundle import ConfigWorkflow
    from monai.engines import IterationEvents

    _write_only_here()
    _load_safely(job["stand_ins"], job["numpy_globals"])
    _never_invert_normalisation()
    workflow = ConfigWorkflow(
        ".job/inference.yaml", ".job/metadata.json", False, workflow_type=None
    )
    workflow.initialize()
    evaluator = workflow.parser.get_parsed_content(job["evaluator"])
    if job["flips"]:
        evaluator.inferer = _with_flips(evaluator.inferer, job["flips"])
    if job["output"]:
        evaluator.inferer = _with_output(evaluator.inferer, job["output"])
    kept: dict[str, Any] = {}

    def keep_scores(engine: Any) -> None:
        scores = [engine.state.output[key][0] for key in job["pred_keys"]]
        step = math.ceil((len(scores) * scores[0].numel() / _MOST_SCORES) ** (1 / 3))
        sample = (slice(None), *[slice(None, None, step)] * (scores[0].ndim - 1))
        values = [np.array(fold[sample].float()) for fold in scores]
        kept.update(values=values, shape=scores[0].shape[1:], step=step)
        image = engine.state.batch.get("image")
        if (affine := getattr(image, "meta", {}).get("original_affine")) is not None:
            kept.update(affine=np.asarray(affine, np.float64).reshape(-1, *affine.shape[-2:])[0])

    evaluator.add_event_handler(IterationEvents.FORWARD_COMPLETED, keep_scores)
    workflow.run()
    if job["classifies"]:
        kept["output"] = np.asarray(evaluator.state.output[0]["pred"], np.float32)
    np.savez("scores.npz", **kept)


def _write_only_here() -> None:
    """Forbid changes outside the working directory: a bundle may clear its results folder."""
    allowed = (Path.cwd().resolve(), Path("/dev"), Path("/proc"))

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _CHANGES or (event == "open" and not arguments[2] & _WRITING):
            return
        paths = arguments[:2] if event == "os.rename" else arguments[:1]
        for path in (p for p in paths if not isinstance(p, int)):
            real = Path(os.fsdecode(path)).resolve()
            if not any(map(real.is_relative_to, allowed)):
                raise PermissionError(f"it would change {real.name}, which a proof may not")

    sys.addaudithook(check)


def _load_safely(stand_ins: dict[str, str], numpy_globals: dict[str, str]) -> None:
    """Make torch load onto the CPU, and with `weights_only`, whatever the bundle says."""
    import torch

    load = torch.load
    allowed: Any = [(pkgutil.resolve_name(here), name) for name, here in numpy_globals.items()]
    torch.serialization.add_safe_globals(allowed)

    def safely(f: Any, *_: object, **__: object) -> Any:
        file = Path(f if isinstance(f, str | os.PathLike) else f.name).resolve()
        return load(stand_ins.get(str(file), file), "cpu", weights_only=True)

    torch.load = safely
    torch.jit.load = lambda f, map_location=None, *more, **named: torch.jit._serialization.load(
        f, "cpu", *more, **named
    )


def _never_invert_normalisation() -> None:
    """Make `Invertd` leave the normalisation alone. Since MONAI 1.6.2 it would undo it on labels."""
    from monai.transforms import NormalizeIntensity

    def forget(self: Any, data: Any) -> Any:
        self.pop_transform(data)
        return data

    if hasattr(NormalizeIntensity, "inverse"):
        NormalizeIntensity.inverse = forget  # type: ignore[method-assign]


def _with_output(inferer: Any, place: list[Any]) -> Any:
    """Return the inferer, applied to one of the tensors that the network returns."""
    return lambda image, network: inferer(
        image, lambda batch: functools.reduce(operator.getitem, place, network(batch))
    )


def _with_flips(inferer: Any, axes: list[int]) -> Any:
    """Return the inferer, with each window's scores averaged over its mirror images."""
    from monai.transforms import Flip

    sliced = getattr(inferer, "spatial_dim", None)  # a 2-D network does not see that axis
    axes = [a - (sliced is not None and a > sliced) for a in axes if a != sliced]
    choices = itertools.product((False, True), repeat=len(axes))
    flips = [Flip([1 + a for a in itertools.compress(axes, chosen)]) for chosen in choices]

    def infer(image: Any, network: Any) -> Any:
        def mean(batch: Any) -> Any:
            return sum(flip(network(flip(batch))) for flip in flips) / len(flips)

        return inferer(image, mean)

    return infer


if __name__ == "__main__":
    main(json.loads(Path(".job/job.json").read_text("utf-8")))
