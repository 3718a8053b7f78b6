"""The JSON files of a training set: for nnU-Net, for MONAI, and on where its masks come from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from typing_extensions import TypedDict

from monai_triton.cohort.exporting.classes import Classes
from monai_triton.core import VERSION
from monai_triton.formats.outputs.ours import IMAGES

FORMAT_VERSION = 1
MASKS, SUFFIX = "labelsTr", ".nii.gz"
DATASET, DATALIST = "dataset.json", "datalist.json"
ORIGIN, SPLITS = "origin.json", "splits_final.json"


class MaskOrigin(TypedDict):
    """One model's part in an exported mask."""

    model: str
    model_version: int
    weights_sha256: str | None
    mode: str
    corrected: bool
    accepted: bool  # in review, and on this very mask


@dataclass(frozen=True)
class TrainingCase:
    """A case whose files are ready."""

    name: str
    origins: list[MaskOrigin]
    modalities: list[str | None]  # of each channel
    patient: str | None

    @property
    def corrected(self) -> bool:
        """Whether its mask differs from what the models gave."""
        return any(origin["corrected"] for origin in self.origins)


def image_name(case: str, channel: int) -> str:
    """Return the name of one channel's file, below the set's folder."""
    return f"{IMAGES}/{case}_{channel:04}{SUFFIX}"


def mask_name(case: str) -> str:
    """Return the name of a case's mask, below the set's folder."""
    return f"{MASKS}/{case}{SUFFIX}"


def describe(cases: Sequence[TrainingCase]) -> str:
    """Return a sentence that says whose masks these are."""
    models = {f"{o['model']} v{o['model_version']}": None for case in cases for o in case.origins}
    corrected = sum(case.corrected for case in cases)
    return (
        f"Model-labelled by {', '.join(models)}: {len(cases) - corrected} mask(s) are as "
        f"predicted, and {corrected} were corrected afterwards. {ORIGIN} says which."
    )


def encode_lists(
    cases: Sequence[TrainingCase],
    channels: Sequence[str],
    classes: Classes,
    folds: Mapping[str, int],
    *,
    splits: bool,
) -> dict[str, bytes]:
    """Return the files by name, with dataset.json last. With `splits`, nnU-Net gets the folds too."""
    shared = {"format_version": FORMAT_VERSION, "description": describe(cases)}
    by_index = {str(index): name for index, name in enumerate(channels)}
    files: dict[str, object] = {
        ORIGIN: {
            **shared,
            "exported_by": f"monai-triton {VERSION}",
            "cases": {case.name: case.origins for case in cases},
        },
        DATALIST: {
            **shared,
            "modality": by_index,
            "labels": {str(value): name for value, name in enumerate(classes.titles)},
            "numTraining": len(cases),
            "training": [_entry(case, folds) for case in cases],
            "testing": [],
        },
    }
    if splits:
        files[SPLITS] = [
            {
                "train": sorted(name for name in folds if folds[name] != fold),
                "val": sorted(name for name in folds if folds[name] == fold),
            }
            for fold in sorted(set(folds.values()))
        ]
    files[DATASET] = {
        **shared,
        "channel_names": by_index,
        **classes.for_nnunet(),
        "numTraining": len(cases),
        "file_ending": SUFFIX,
        # The usual reader ignores orientation, so the trained network would get a scan of another
        # voxel order mirrored. It also cannot read a sheared grid.
        "overwrite_image_reader_writer": "NibabelIOWithReorient",
    }
    return {name: json.dumps(content, indent=1).encode() + b"\n" for name, content in files.items()}


def _entry(case: TrainingCase, folds: Mapping[str, int]) -> dict[str, object]:
    images = [image_name(case.name, channel) for channel in range(len(case.modalities))]
    return {
        "image": images if len(images) > 1 else images[0],
        "label": mask_name(case.name),
        **({"fold": folds[case.name]} if folds else {}),
        "corrected": case.corrected,
    }
