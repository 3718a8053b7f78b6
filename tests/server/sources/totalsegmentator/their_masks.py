"""Run TotalSegmentator on many scans in one process, since starting it takes longer than a small scan.

The one argument is a JSON list, with a weights folder and the command's arguments for each scan.
This file imports nothing of ours.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import nibabel
import numpy as np


def licensed(scan, mask, task):
    """The command stops without a key, so this hands its pipeline what the command would."""
    from totalsegmentator.map_tasks_config import DEFAULT_CONFIG, TASK_CONFIGS
    from totalsegmentator.map_to_binary import class_map
    from totalsegmentator.nnunet import nnUNet_predict_image
    from totalsegmentator.python_api import totalsegmentator

    own, masks = DEFAULT_CONFIG | TASK_CONFIGS[task], {}
    if own["crop"]:
        robust = own["robust_crop"]
        rough = totalsegmentator(scan, fast=robust, fastest=not robust, device="cpu", quiet=True)
        for argument, key in (("crop", "crop"), ("remove_outside_mask", "remove_outside")):
            values = [v for v, name in class_map["total"].items() if name in (own[key] or ())]
            inside = np.isin(rough.get_fdata(), values).astype(np.uint8)
            masks[argument] = nibabel.Nifti1Image(inside, rough.affine)
    keys = ("task_id", "model", "folds", "trainer", "resample", "remove_outside_dilation")
    given = {key: own[key] for key in keys} | masks | {"crop_addon": [20] * 3, "quiet": True}
    nnUNet_predict_image(scan, mask, task_name=task, nr_threads_saving=1, device="cpu", **given)


def main(commands):
    from totalsegmentator import python_api
    from totalsegmentator.bin import TotalSegmentator
    from totalsegmentator.config import setup_nnunet
    from totalsegmentator.map_to_binary import commercial_models

    setup_nnunet()
    # Each network's workers would import torch anew. These are copies of a process that has it.
    workers = multiprocessing.get_context("forkserver")
    workers.set_forkserver_preload(["totalsegmentator.nnunet"])
    multiprocessing.get_context = lambda method=None: workers
    multiprocessing.cpu_count = lambda: 1
    python_api.convert_device_to_string = str  # or `teeth` fails on a CPU, for a device of None
    link = Path(os.environ["TOTALSEG_WEIGHTS_PATH"])
    for weights, *arguments in commands:
        link.unlink(missing_ok=True)
        link.symlink_to(weights)
        _, scan, _, mask, _, task, *_ = arguments
        if task in commercial_models:
            licensed(scan, mask, task)
        else:
            sys.argv[1:] = [*arguments, "--ml", "-d", "cpu", "--nr_thr_saving", "1", "--quiet"]
            TotalSegmentator.main()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
