"""A dataset's folder with several trained configurations, and nnU-Net's choice among them."""

import json
import pickle
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import torch

from benchmarks.nnunet import seeded

FLAT, FULL, LOW, CASCADE = "2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres"
KEEP_LARGEST = (
    b"nnunetv2.postprocessing.remove_connected_components\n"
    b"remove_all_but_largest_component_from_segmentation"
)


def named(configuration):
    return f"nnUNetTrainer__nnUNetPlans__{configuration}"


@dataclass
class Dataset:
    """`training` has the arguments of `write_results` for each configuration that has any."""

    patch: tuple = (16, 24, 16)
    spacing_mm: tuple = (3.5, 2.4, 2.7)
    features: tuple = (4, 8)
    schemes: tuple = ("CTNormalization",)
    reader: str = "SimpleITKIO"
    plans: dict = field(default_factory=dict)
    shared: dict = field(default_factory=dict)  # by all the configurations
    dataset: dict = field(default_factory=dict)
    training: dict = field(default_factory=dict)
    labels: int = 3

    def write(self, root, *configurations):
        def planned(patch, spacing_mm):
            return seeded.plans(patch, spacing_mm, self.features, self.schemes, self.reader)

        plans = planned(self.patch, self.spacing_mm) | self.plans
        each = plans["configurations"]
        each |= planned(self.patch[1:], self.spacing_mm[1:])["configurations"]
        for own in each.values():
            own.update(self.shared)
        coarse = [1.6 * mm for mm in self.spacing_mm]
        each[LOW] = each[FULL] | {"spacing": coarse, "next_stage": CASCADE}
        each[CASCADE] = {"inherits_from": FULL, "previous_stage": LOW}
        channels = [f"c{number}" for number in range(len(self.schemes))]
        dataset = seeded.dataset(self.labels, channels) | self.dataset
        for own in configurations:
            given = {"seed": list(each).index(own)} | self.training.get(own, {})
            folder = seeded.write_results(root, plans, dataset, own, **given)
            if own == CASCADE:
                _calm(folder, len(channels))
        return folder.parent


def _calm(folder, channels):
    """Give the first stage's labels a tenth of their weight, which still decides many voxels.

    An untrained network makes 150 other voxels of each one that a tie has decided in the first stage.
    """
    for file in folder.glob("fold_*/*.pth"):
        checkpoint = torch.load(file, weights_only=False)
        checkpoint["network_weights"]["encoder.stages.0.0.convs.0.conv.weight"][:, channels:] /= 10
        torch.save(checkpoint, file)


def pickled(unions):
    steps = [{"labels_or_regions": union} for union in unions]
    return pickle.dumps(([len] * len(steps), steps), 2).replace(b"__builtin__\nlen", KEEP_LARGEST)


def choose(dataset, configurations, unions=(), folds=(0,), home=None):
    """Write the files of a choice that was made in the folder `home`. Return the pickle's path."""
    names, numbers = list(map(named, configurations)), "_".join(map(str, folds))
    way = (names[0], f"crossval_results_folds_{numbers}", "postprocessing.pkl")
    if names[1:]:
        way = ("ensembles", "___".join(["ensemble", *names, numbers]), way[2])
    (file := dataset.joinpath(*way)).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(pickled(unions))
    home = home or PurePosixPath("/cluster/nnUNet_results/Dataset001_Seeded")
    selected = [
        {"configuration": own, "trainer": "nnUNetTrainer", "plans_identifier": "nnUNetPlans"}
        for own in configurations
    ]
    best = {"postprocessing_file": str(home.joinpath(*way)), "selected_model_or_models": selected}
    content = {"folds": folds, "dataset_name_or_id": "1", "best_model_or_ensemble": best}
    (dataset / "inference_information.json").write_text(json.dumps(content))
    return file
