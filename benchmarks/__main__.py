"""`make bench`. Run it on a machine that is doing nothing else."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.nnunet import tables as nnunet
from benchmarks.nnunet import tasks
from benchmarks.node import node_table
from benchmarks.parts import (
    chart,
    files,
    folds,
    footprint,
    measuring,
    modes,
    networks,
    review,
    scoring,
    serving,
    shell,
    speed,
)
from benchmarks.real_model import real_model_table
from benchmarks.subject import Subject, data_folder
from benchmarks.tables import ROOT, Results, machine

_NNUNETS = ("nnunet", "classes", "totalsegmentator", "tasks", "idle")
_PARTS = (
    *(
        "memory",
        "folds",
        "speed",
        "networks",
        "shell",
        "files",
        "study",
        "review",
        "serving",
        "modes",
    ),
    *("measure", "node", "real"),
    *_NNUNETS,
)
_OUT = ROOT / "build" / "bench"


def main() -> None:
    """Run the chosen parts, and print or publish their tables."""
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument("--scan", type=Path, help="default: the test data's, or else a phantom")
    parser.add_argument("--weights", help="a bundle, a model.pt or demo")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--one-scan", action="store_true", help="of speed, only the main table")
    parser.add_argument(
        "--publish", action="store_true", help="rewrite docs/reference/performance.md"
    )
    options = parser.parse_args()
    results = Results(_OUT, ROOT / "docs/reference/performance.md" if options.publish else None)
    with tempfile.TemporaryDirectory(prefix="bench-") as work:
        subject = Subject.choose(options.scan, options.weights, Path(work))
        if set(options.only) - {*_NNUNETS, "real"}:
            results.add("setup", f"{machine()}\n{subject}")
        if set(options.only) & set(_NNUNETS):
            results.add("nnunet_setup", machine())
        if "memory" in options.only:  # first, while this process holds no freed memory
            results.add("memory", footprint.memory_table(subject))
        if "folds" in options.only:
            results.add("folds", folds.folds_table(subject))
        if "speed" in options.only:
            races, tuning = speed.race(subject, options.rounds, one_scan=options.one_scan)
            for name, sides in races.items():
                results.add(name, speed.speed_table(sides))
            results.add("tuning", f"Here that came to {tuning}.")
            results.add("floor", speed.floor(subject))
            chart.draw(
                races["speed"],
                machine(),
                (ROOT / "docs/images" if options.publish else _OUT) / "speed.png",
            )
        if "networks" in options.only:
            results.add("networks", networks.network_table(subject, options.rounds // 2 + 1))
            results.add("forms", networks.forms_table(subject, options.rounds))
        if "shell" in options.only:
            results.add("shell", shell.shell_table(subject, options.rounds // 2 + 1))
        if "real" in options.only and (data := data_folder()):
            series = data / "real-model/ProstateX-0001"
            results.add("real", real_model_table(series, subject.work, options.rounds // 2 + 1))
        if "files" in options.only:
            results.add("files", files.file_table(subject, options.rounds))
        if "node" in options.only:
            results.add("node", node_table(subject, options.rounds))
        if "study" in options.only:
            results.add("scoring", scoring.scoring_table(subject, options.rounds))
        if "review" in options.only:
            results.add("review", review.review_table(subject))
            many_labels = measuring.results_folder(subject, subject.work / "review-labels")
            results.add("viewer", review.large_scan_table(subject, many_labels, options.rounds))
        if "measure" in options.only:
            results.add("measure", measuring.measuring_table(subject, options.rounds // 2 + 1))
        if "serving" in options.only:
            results.add("transports", serving.transport_table(subject, options.rounds))
            results.add("concurrency", serving.concurrency_table(subject, options.rounds))
        if "modes" in options.only:
            focused, fast = modes.mode_tables(subject)
            results.add("focused", focused)
            results.add("fast", fast)
        if "nnunet" in options.only:
            results.add("nnunet", nnunet.nnunet_table(subject))
        if "classes" in options.only:
            results.add("classes", nnunet.classes_table(subject))
        if "totalsegmentator" in options.only:
            results.add("totalsegmentator", nnunet.totalsegmentator_table(subject))
        if "tasks" in options.only:
            results.add("tasks", tasks.tasks_table(subject))
        if "idle" in options.only:
            results.add("idle", tasks.idle_table(subject))
    print(f"The results are in {_OUT}.")


if __name__ == "__main__":
    main()
