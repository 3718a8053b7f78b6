"""A program that runs nnU-Net's own predictor on `job.json`. It imports nothing of this package."""

import json
import sys
from pathlib import Path
from typing import Any

_SAMPLED_VALUES = 2**22


def main() -> None:
    """Write mask.nii.gz and scores.npz; and the file lacks_trainer if the trainer is not found."""
    import nibabel
    import numpy as np
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.postprocessing.remove_connected_components import (
        remove_all_but_largest_component_from_segmentation as keep_largest,
    )

    job, scores = json.loads(Path("job.json").read_text()), []

    class Predictor(nnUNetPredictor):
        def predict_logits_from_preprocessed_data(self, data: Any) -> Any:
            scores.append(super().predict_logits_from_preprocessed_data(data))
            return scores[-1]

    predictor = Predictor(job["step"], device=torch.device("cpu"), allow_tqdm=False)
    try:
        predictor.initialize_from_trained_model_folder("model", tuple(range(job["folds"])))
    except RuntimeError as error:
        if job["trainer"] not in str(error):
            raise
        Path("lacks_trainer").touch()
        if not job["may_stand_in"]:
            return
        file = next(Path("model/fold_0").iterdir())
        torch.save(torch.load(file, weights_only=True) | {"trainer_name": "nnUNetTrainer"}, file)
        predictor.initialize_from_trained_model_folder("model", tuple(range(job["folds"])))
    predictor.allowed_mirroring_axes = job["mirror_axes"] or None

    reader = predictor.plans_manager.image_reader_writer_class()
    first: Any = nibabel.load(job["files"][0])
    if reads_nifti := ".nii.gz" in reader.supported_file_endings:
        image, properties = reader.read_images(job["files"])
    else:  # give the voxels as nnU-Net's readers of pictures and TIFF stacks would
        planes = [np.asarray(nibabel.load(file).dataobj, np.float32) for file in job["files"]]  # type: ignore[attr-defined]
        image = np.stack([np.atleast_3d(plane).T for plane in planes])
        spacing = [999, 1, 1] if first.ndim == 2 else first.header.get_zooms()[::-1]
        properties = {"spacing": [float(mm) for mm in spacing]}
    mask = predictor.predict_single_npy_array(image, properties)
    for union in job["unions"]:
        mask = keep_largest(mask, union)
    if reads_nifti:
        reader.write_seg(mask, "mask.nii.gz", properties)
    else:
        nibabel.save(nibabel.Nifti1Image(mask.T, first.affine), "mask.nii.gz")

    whole = scores[0].movedim(1, -1) if first.ndim == 2 else scores[0]
    step = int((whole.numel() / _SAMPLED_VALUES) ** (1 / 3)) + 1
    sample = whole[:, ::step, ::step, ::step].float().numpy()
    np.savez("scores.npz", values=sample[None], shape=whole.shape[1:], step=step)


if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).parent))  # the files here would hide other modules
    main()
