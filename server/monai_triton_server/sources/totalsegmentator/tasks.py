"""TotalSegmentator's tasks, which are the rows of `tasks.yaml`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator

BY_LICENCE = "from its makers, on request"
_CT_PAPER = (
    "Wasserthal J, Breit HC, Meyer MT, et al. TotalSegmentator: Robust Segmentation of 104 Anatomic "
    "Structures in CT Images. Radiol Artif Intell. 2023;5(5):e230024. doi:10.1148/ryai.230024"
)
_MR_PAPER = (
    "Akinci D'Antonoli T, Berger LK, Indrakanti AK, et al. TotalSegmentator MRI: Robust "
    "Sequence-independent Segmentation of Multiple Anatomic Structures in MRI. Radiology. "
    "2025;314(2):e241613. doi:10.1148/radiol.241613"
)
_SIDES = {"<": ("_left", "_right"), ">": ("_right", "_left")}


def _names(text: str) -> Iterator[str]:
    """Yield the names in a text, in the shorthand that the head of `tasks.yaml` explains."""
    for word in text.split():
        if run := re.fullmatch(r"(\D+)(\d+)\.\.(\d+)", word):
            first, last = int(run[2]), int(run[3])
            way = 1 if first < last else -1
            yield from (f"{run[1]}{number}" for number in range(first, last + way, way))
        else:
            yield from (word.rstrip("<>") + side for side in _SIDES.get(word[-1], ("",)))


_Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
_Spacing = Annotated[
    tuple[float, float, float], BeforeValidator(lambda mm: mm if isinstance(mm, list) else [mm] * 3)
]


class _Row(BaseModel, frozen=True, extra="forbid"):
    pass


class TaskLabels(_Row, frozen=True):
    """Some labels of an earlier task, and a margin around them."""

    task: str
    labels: _Names
    margin_mm: float


class _CoarserForm(_Row, frozen=True):
    mm: float
    flag: str  # of TotalSegmentator's command
    dataset: str
    trainer: str | None = None  # None: the task's


class TotalSegmentatorTask(_Row, frozen=True):
    """A task. `parts` maps each network's dataset to the labels that it gives."""

    name: str
    flags: tuple[str, ...]  # that make TotalSegmentator's command run this task
    subject: str  # what it segments, in a few words
    modality: Literal["CT", "MR"] = "CT"
    parts: dict[str, _Names]
    dropped: int = 0  # how many classes follow the labels, and served only in training
    release: str | None = None  # that has the weights. None: they come only with a licence
    terms: str = "Apache-2.0"  # of the weights in a release
    trainer: str
    configuration: str = "3d_fullres"
    folds: tuple[str, ...] | None = ("0",)  # None: all that there are
    spacing_mm: _Spacing | None = None  # along R, A and S. None: only nnU-Net resamples
    crop: TaskLabels | None = None
    confine: TaskLabels | None = None  # of the crop's task, if there is a crop
    cleanup: tuple[dict[str, Any], ...] = ()  # steps of `plan.ops.cleanup`
    papers: tuple[str, ...] = ()  # that its makers ask its users to cite as well
    coarser: tuple[_CoarserForm, ...] = ()

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels' names. Their values count from 1, through all the parts."""
        return tuple(name for names in self.parts.values() for name in names)

    @property
    def is_total(self) -> bool:
        """Whether it is one of the main tasks, whose labels are whole organs."""
        return self.name.startswith("total")

    @property
    def step(self) -> float:
        """How far apart its windows are, as a share of their side."""
        return 0.8 if self.is_total else 0.5

    @property
    def folder(self) -> str:
        """The name of the trained configuration's folder, within each dataset's."""
        return f"{self.trainer}__nnUNetPlans__{self.configuration}"

    @property
    def licence(self) -> str:
        """The terms under which the weights may be used."""
        return self.terms if self.release else BY_LICENCE

    @property
    def chain(self) -> list["TotalSegmentatorTask"]:
        """This task, the one that runs before it, and so on."""
        taken = self.crop or self.confine
        return [self, *(TASKS[taken.task].chain if taken else ())]

    @property
    def citations(self) -> tuple[str, ...]:
        """All that a user of the whole chain is asked to cite."""
        own = (f"For the task {task.name}: {link}" for task in self.chain for link in task.papers)
        return _CT_PAPER, *[_MR_PAPER] * (self.modality == "MR"), *own


def _read() -> Iterator[TotalSegmentatorTask]:
    for name, row in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes()).items():
        yield (task := TotalSegmentatorTask(name=name, flags=("--task", name), **row))
        for form in task.coarser:
            changes = {
                "name": f"{name}_{form.mm:g}mm",
                "flags": (*task.flags, form.flag),
                "subject": f"as {name}, but faster and coarser",
                "parts": {form.dataset: task.labels},
                "trainer": form.trainer or task.trainer,
                "spacing_mm": (form.mm,) * 3,
                "coarser": (),
            }
            yield task.model_copy(update=changes)


TASKS: dict[str, TotalSegmentatorTask] = {task.name: task for task in _read()}
