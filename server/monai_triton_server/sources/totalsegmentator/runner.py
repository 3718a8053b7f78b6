"""Run a task by TotalSegmentator's own code and tables, where its command cannot.

This file runs in another process, and imports nothing of ours.
"""

import argparse
from typing import Any

import nibabel
import numpy as np


def whole_chain(task: str, scan: str, mask: str) -> None:
    """Do as the command, which fails on a CPU if one task runs another: it passes on no device."""
    from totalsegmentator import python_api

    python_api.convert_device_to_string = str
    python_api.totalsegmentator(scan, mask, ml=True, nr_thr_saving=1, task=task, device="cpu")


def last_stage(task: str, scan: str, mask: str) -> None:
    """Run the task's own networks on the whole scan, with the weights that the user has installed."""
    from totalsegmentator.config import setup_nnunet
    from totalsegmentator.map_tasks_config import DEFAULT_CONFIG, TASK_CONFIGS

    setup_nnunet()  # sets the variables that nnU-Net reads as it is imported
    from totalsegmentator.nnunet import nnUNet_predict_image

    config = DEFAULT_CONFIG | TASK_CONFIGS[task]
    image: Any = nibabel.load(scan)
    everything = nibabel.Nifti1Image(np.ones(image.shape, np.uint8), image.affine)
    nnUNet_predict_image(
        scan,
        mask,
        **{key: config[key] for key in ("task_id", "model", "folds", "trainer", "resample")},
        crop=everything if config["crop"] else None,
        vertebrae_body_mask=everything,
        task_name=task.removesuffix("_refined"),
        output_task_name=task,
        nr_threads_saving=1,
        device="cpu",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("function", choices=("whole_chain", "last_stage"))
    for flag, name in (("--task", "task"), ("-i", "scan"), ("-o", "mask")):
        parser.add_argument(flag, dest=name)
    given = vars(parser.parse_args())
    globals()[given.pop("function")](**given)
