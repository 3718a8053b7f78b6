"""nnU-Net's and TotalSegmentator's own commands, from the folder that `make oracles` fills."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.tables import ROOT

ORACLES = ROOT / "build/oracles"
_PREDICT = Path(__file__).with_name("timed.py").read_text()
_STATISTICS = (
    "import sys, nibabel, numpy; from totalsegmentator.statistics import get_basic_statistics; "
    "mask = numpy.asarray(nibabel.load(sys.argv[1]).dataobj); "
    "get_basic_statistics(mask, *sys.argv[2:], quiet=True, exclude_masks_at_border=False)"
)
_ENTRY_POINTS = {
    "ensemble": "ensembling.ensemble import entry_point_ensemble_folders",
    "apply_postprocessing": "postprocessing.remove_connected_components "
    "import entry_point_apply_postprocessing",
    "find_best_configuration": "evaluation.find_best_configuration "
    "import find_best_configuration_entry_point",
}


class Command(NamedTuple):
    """A process to start, and the mask that it will write."""

    arguments: list[str]
    env: dict[str, str]
    mask: Path


def environment(results: Path) -> dict[str, str]:
    """In which both can be imported, and find their models in `results`."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ORACLES)]))
    folders = dict.fromkeys(("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"), str(results))
    return {**os.environ, **folders, "PYTHONPATH": path}


def nnunet_predict(model: Path, files: Sequence[Path], work: Path, *flags: str) -> Command:
    """`nnUNetv2_predict` on one case, which has a file for each channel."""
    (work / "in").mkdir(parents=True, exist_ok=True)
    ending = json.loads((model / "dataset.json").read_text())["file_ending"]
    for channel, file in enumerate(files):
        shutil.copyfile(file, work / f"in/case_{channel:04}{ending}")
    trainer, _, configuration = model.name.split("__")
    arguments = [
        *(sys.executable, "-c", _PREDICT, "-i", str(work / "in"), "-o", str(work / "out")),
        *("-d", model.parent.name, "-tr", trainer, "-c", configuration, *flags),
    ]
    return Command(arguments, environment(model.parents[1]), work / f"out/case{ending}")


def nnunet_tool(name: str, results: Path, gives: Path, *flags: object) -> Command:
    """Another of nnU-Net's commands, by its name after `nnUNetv2_`, with one worker."""
    program = f"from nnunetv2.{_ENTRY_POINTS[name]} as main; main()"
    arguments = [sys.executable, "-c", program, *map(str, flags), "-np", "1"]
    return Command(arguments, environment(results), gives)


def totalsegmentator(weights: Path, scan: Path, work: Path, *flags: str) -> Command:
    """Offline, and with its usage reports off. Without `--ml`, the mask is a folder."""
    work.mkdir(parents=True, exist_ok=True)
    config = {"totalseg_id": "benchmark", "send_usage_stats": False, "prediction_counter": 0}
    (work / "config.json").write_text(json.dumps(config))
    homes = {"TOTALSEG_HOME_DIR": str(work), "TOTALSEG_WEIGHTS_PATH": str(weights)}
    mask = work / ("mask.nii.gz" if "--ml" in flags else "masks")
    program = (sys.executable, "-m", "totalsegmentator.bin.TotalSegmentator")
    # For each part it starts this many workers, of which one scan keeps only one busy.
    arguments = [*program, "-i", str(scan), "-o", str(mask), "--nr_thr_saving", "1", *flags]
    return Command(arguments, environment(weights) | homes, mask)


def totalsegmentator_statistics(scan: Path, mask: Path, work: Path) -> Command:
    """What `--statistics --stats_include_incomplete` runs once the mask is made, and nothing else."""
    arguments = [sys.executable, "-c", _STATISTICS, mask, scan, gives := work / "statistics.json"]
    return Command([*map(str, arguments)], environment(work), gives)


def dice_by_label(found: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.float64]:
    """Of the labels that have over 300 voxels in either mask."""
    kinds, bins = (found, expected, found[found == expected]), max(found.max(), expected.max())
    ours, theirs, both = (np.bincount(k.ravel("K"), minlength=int(bins) + 1)[1:] for k in kinds)
    large = np.maximum(ours, theirs) > 300
    return np.asarray(2 * both[large] / (ours + theirs)[large])
