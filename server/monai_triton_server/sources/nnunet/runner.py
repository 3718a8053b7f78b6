"""A program that runs nnU-Net's own predictor on `job.json`. It imports nothing of this package.

The job's first model is the one that runs last. Any others are its first stage and its partners.
"""

import functools
import json
import sys
from pathlib import Path
from typing import Any

_SAMPLED_VALUES = 2**22


def _predictor(folder: Path, model: dict[str, Any]) -> Any:
    """Return a predictor that keeps its `scores`. Without its trainer, write the file lacks_trainer."""
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    class Predictor(nnUNetPredictor):
        def predict_logits_from_preprocessed_data(self, data: Any) -> Any:
            self.scores = super().predict_logits_from_preprocessed_data(data)
            return self.scores

    predictor = Predictor(model["step"], device=torch.device("cpu"), allow_tqdm=False)
    try:
        predictor.initialize_from_trained_model_folder(str(folder), tuple(range(model["folds"])))
    except RuntimeError as error:
        if model["trainer"] not in str(error):
            raise
        (folder / "lacks_trainer").touch()
        if not model["may_stand_in"]:
            sys.exit()
        file = next((folder / "fold_0").iterdir())
        torch.save(torch.load(file, weights_only=True) | {"trainer_name": "nnUNetTrainer"}, file)
        predictor.initialize_from_trained_model_folder(str(folder), tuple(range(model["folds"])))
    predictor.allowed_mirroring_axes = model["mirror_axes"] or None
    return predictor


def main() -> None:
    """Write mask.nii.gz, and in scores.npz the scores of the network that runs last."""
    import nibabel
    import numpy as np
    from nnunetv2.ensembling.ensemble import average_probabilities
    from nnunetv2.postprocessing.remove_connected_components import (
        remove_all_but_largest_component_from_segmentation as keep_largest,
    )

    job = json.loads(Path("job.json").read_text())
    predictors = [_predictor(Path(f"model{n}"), model) for n, model in enumerate(job["models"])]
    last, members = predictors[0], [0, *job["partners"]] if job["partners"] else []

    reader = last.plans_manager.image_reader_writer_class()
    first: Any = nibabel.load(job["files"][0])
    if reads_nifti := ".nii.gz" in reader.supported_file_endings:
        image, properties = reader.read_images(job["files"])
    else:  # give the voxels as nnU-Net's readers of pictures and TIFF stacks would
        planes = [np.asarray(nibabel.load(file).dataobj, np.float32) for file in job["files"]]  # type: ignore[attr-defined]
        image = np.stack([np.atleast_3d(plane).T for plane in planes])
        spacing = [999, 1, 1] if first.ndim == 2 else first.header.get_zooms()[::-1]
        properties = {"spacing": [float(mm) for mm in spacing]}

    @functools.cache
    def predicted(number: int) -> Any:
        stage = job["models"][number]["first_stage"]
        earlier = None if stage is None else predicted(stage)[None].astype(np.float32)  # as if read
        found = predictors[number].predict_single_npy_array(
            image, dict(properties), earlier, save_or_return_probabilities=number in members
        )
        if number not in members:
            return found
        np.savez(f"member{number}.npz", probabilities=found[1])
        return found[0]

    mask, *_ = map(predicted, members or [0])
    if members:
        mean = average_probabilities([f"member{number}.npz" for number in members])
        mask = last.label_manager.convert_probabilities_to_segmentation(mean)
    for union in job["unions"]:
        mask = keep_largest(mask, union)
    if reads_nifti:
        reader.write_seg(mask, "mask.nii.gz", properties)
    else:
        nibabel.save(nibabel.Nifti1Image(mask.T.astype(np.int16), first.affine), "mask.nii.gz")

    whole = last.scores.movedim(1, -1) if first.ndim == 2 else last.scores
    step = int((whole.numel() / _SAMPLED_VALUES) ** (1 / 3)) + 1
    sample = whole[:, ::step, ::step, ::step].float().numpy()
    np.savez("scores.npz", values=sample[None], shape=whole.shape[1:], step=step)


if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).parent))  # the files here would hide other modules
    main()
