"""What an ensemble's folds, and probabilities, add to the memory and the time of one network."""

import time
from pathlib import Path

import torch
import yaml

from benchmarks.memory import PeakMemory
from benchmarks.subject import Subject
from benchmarks.tables import duration, gigabytes, table
from monai_triton import Client
from monai_triton_server.adding.add import AddOptions, add

_FOLDS = 5
_ACTIVATE, _INVERT = {"Activationsd": {"softmax": True}}, {"Invertd": {"nearest_interp": False}}
_ARGMAX = {"AsDiscreted": {"argmax": True}}
# The number of folds, their postprocessing, and whether probabilities are asked for.
_ROWS: dict[str, tuple[int, list[object], bool]] = {
    "One network": (1, [_ACTIVATE, _INVERT, _ARGMAX], False),
    "One network, with probabilities": (1, [_ACTIVATE, _INVERT, _ARGMAX], True),
    "Five folds, mean of scores": (_FOLDS, ["MeanEnsembled", _ACTIVATE, _INVERT, _ARGMAX], False),
    "Five folds, mean of probabilities": (
        _FOLDS,
        [_ACTIVATE, "MeanEnsembled", _INVERT, _ARGMAX],
        False,
    ),
    "Five folds, vote": (
        _FOLDS,
        [_ACTIVATE, _INVERT, _ARGMAX, {"VoteEnsembled": {"num_classes": 2}}],
        False,
    ),
}


def _write_folds(subject: Subject, folder: Path) -> dict[str, object]:
    """The subject's model as a YAML file's content. Its folds differ by a little noise."""
    source, network = subject.network()
    folder.mkdir()
    for fold in range(_FOLDS):
        torch.manual_seed(fold)
        state = {
            name: tensor * (1 + 0.01 * torch.randn_like(tensor)) if tensor.ndim > 1 else tensor
            for name, tensor in network.state_dict().items()
        }
        torch.save(state, folder / f"{fold}.pt")
    window = {k: v for k, v in source.parsed.inferer.items() if k != "_target_"}
    steps = source.parsed.before.steps
    return {"network": source.bundle.raw("network_def"), "transforms": steps, "window": window}


def folds_table(subject: Subject) -> str:
    """Each row gets a fresh server, and the scan twice. The time is the second's."""
    folder, rows = subject.work / "folds", []
    model = _write_folds(subject, folder)
    for number, (name, (folds, post, maps)) in enumerate(_ROWS.items()):
        own = {"weights": [f"{fold}.pt" for fold in range(folds)], "postprocessing": post}
        (folder / "model.yaml").write_text(yaml.safe_dump(model | own))
        add(
            str(folder / "model.yaml"),
            folder / str(number),
            AddOptions(check=False),
            lambda _: None,
        )
        with (
            subject.serve(folder / str(number)) as server,
            Client(server.grpc_url, model="model") as client,
            PeakMemory(server.family) as memory,
        ):
            for _ in range(2):
                started = time.perf_counter()
                client.segment(subject.scan, probabilities=maps)
        rows.append((name, memory.idle, memory.peak - memory.idle, time.perf_counter() - started))
    return table(
        ["", "Idle", "Added at the peak", "Ratio", "Wall time"],
        (
            [name, gigabytes(idle), gigabytes(added), f"{added / rows[0][2]:.2f}x", duration(wall)]
            for name, idle, added, wall in rows
        ),
    )
