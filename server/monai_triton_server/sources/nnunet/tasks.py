"""TotalSegmentator's tasks under the Apache-2.0 licence: their networks, and their labels in order."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TotalSegmentatorTask:
    """A task. `parts` maps each network's dataset to its classes' names, without the background."""

    name: str
    modality: str
    spacing_mm: float
    release: str
    trainer: str
    parts: dict[str, list[str]]
    flags: tuple[str, ...]  # that make TotalSegmentator's command run this task

    @property
    def labels(self) -> list[str]:
        """The labels' names. Their values count from 1, through all the parts."""
        return [name for names in self.parts.values() for name in names]

    def at_3mm(self, dataset: str, trainer: str) -> "TotalSegmentatorTask":
        """Return the task's fast form, in which one network gives all the labels."""
        changes = {"name": f"{self.name}_3mm", "spacing_mm": 3.0, "trainer": trainer}
        return replace(self, parts={dataset: self.labels}, flags=(*self.flags, "--fast"), **changes)  # type: ignore[arg-type]


def _names(text: str) -> list[str]:
    """Split a text into names. `name<` stands for its left and then its right, `name>` the reverse."""
    sides = {"<": ("_left", "_right"), ">": ("_right", "_left")}
    return [
        word.rstrip("<>") + side for word in text.split() for side in sides.get(word[-1], ("",))
    ]


_ABDOMEN = "spleen kidney> gallbladder liver stomach pancreas adrenal_gland>"
_PELVIS = "small_bowel duodenum colon urinary_bladder prostate"
_VEINS = "inferior_vena_cava portal_vein_and_splenic_vein iliac_artery< iliac_vena<"
_LIMBS = "humerus< scapula< clavicula< femur< hip<"
_MUSCLES = "gluteus_maximus< gluteus_medius< gluteus_minimus< autochthon< iliopsoas< brain"
_SPINE = (("S", 1), ("L", 5), ("T", 12), ("C", 7))

_CT = TotalSegmentatorTask(
    name="total",
    modality="CT",
    spacing_mm=1.5,
    release="v2.0.0-weights",
    trainer="nnUNetTrainerNoMirroring",
    parts={
        "Dataset291_TotalSegmentator_part1_organs_1559subj": _names(
            f"{_ABDOMEN} lung_upper_lobe_left lung_lower_lobe_left lung_upper_lobe_right "
            "lung_middle_lobe_right lung_lower_lobe_right esophagus trachea thyroid_gland "
            f"{_PELVIS} kidney_cyst<"
        ),
        "Dataset292_TotalSegmentator_part2_vertebrae_1532subj": [
            "sacrum",
            *(f"vertebrae_{level}{n}" for level, count in _SPINE for n in range(count, 0, -1)),
        ],
        "Dataset293_TotalSegmentator_part3_cardiac_1559subj": _names(
            "heart aorta pulmonary_vein brachiocephalic_trunk subclavian_artery> "
            "common_carotid_artery> brachiocephalic_vein< atrial_appendage_left "
            f"superior_vena_cava {_VEINS}"
        ),
        "Dataset294_TotalSegmentator_part4_muscles_1559subj": _names(
            f"{_LIMBS} spinal_cord {_MUSCLES} skull"
        ),
        "Dataset295_TotalSegmentator_part5_ribs_1559subj": [
            *(f"rib_{side}_{n}" for side in ("left", "right") for n in range(1, 13)),
            *("sternum", "costal_cartilages"),
        ],
    },
    flags=("--task", "total"),
)
_MR = TotalSegmentatorTask(
    name="total_mr",
    modality="MR",
    spacing_mm=1.5,
    release="v2.5.0-weights",
    trainer="nnUNetTrainer_2000epochs_NoMirroring",
    parts={
        "Dataset850_TotalSegMRI_part1_organs_1088subj": _names(
            f"{_ABDOMEN} lung< esophagus {_PELVIS} sacrum vertebrae intervertebral_discs "
            f"spinal_cord heart aorta {_VEINS}"
        ),
        "Dataset851_TotalSegMRI_part2_muscles_1088subj": _names(f"{_LIMBS} {_MUSCLES}"),
    },
    flags=("--task", "total_mr"),
)

_CT_3MM = _CT.at_3mm(
    "Dataset297_TotalSegmentator_total_3mm_1559subj", "nnUNetTrainer_4000epochs_NoMirroring"
)
_MR_3MM = _MR.at_3mm("Dataset852_TotalSegMRI_total_3mm_1088subj", _MR.trainer)
TASKS = {task.name: task for task in (_CT, _CT_3MM, _MR, _MR_3MM)}
