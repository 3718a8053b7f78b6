"""Run the last stage of a task by TotalSegmentator's own code and tables, on a whole scan.

Its command cannot leave a crop out, and runs a licensed task only with the user's key, which the
proof does not read. This file runs in another process, and imports nothing of ours.
"""

import argparse

import nibabel
import numpy as np


def main(task: str, scan: str, mask: str) -> None:
    """Segment the file `scan` into the file `mask`."""
    from totalsegmentator.config import setup_nnunet
    from totalsegmentator.map_tasks_config import DEFAULT_CONFIG, TASK_CONFIGS

    setup_nnunet()  # sets the variables that nnU-Net reads as it is imported
    from totalsegmentator.nnunet import nnUNet_predict_image

    config, image = DEFAULT_CONFIG | TASK_CONFIGS[task], nibabel.Nifti1Image.load(scan)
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
    for flag, name in (("--task", "task"), ("-i", "scan"), ("-o", "mask")):
        parser.add_argument(flag, dest=name)
    main(**vars(parser.parse_args()))
