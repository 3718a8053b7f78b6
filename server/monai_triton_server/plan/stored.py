"""A version's records: what the model does, what its network is, and how it was proved."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from monai_triton.core.card import CardLabel, CardProof
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.report import RegionEntry, WeightsEntry

# A parameter of a pipeline's config: on a GPU, its network is built for its windows' size alone.
FIXED_WINDOWS = "fixed_windows"
# A parameter of a pipeline's config: on a GPU, TensorRT is asked to run its network in half precision.
TENSORRT_HALF = "tensorrt_half"
# The second input of a network that holds several folds: the one to run, for each window.
FOLD = "FOLD__1"
# The `_target_` that stands for nnU-Net's inferer.
EVEN_WINDOWS = "EvenWindows"
# How a proof's caveat ends, if nnU-Net lacked the class of an unknown trainer.
STOOD_IN = "and ran as nnUNetTrainer"
# How a proof's caveat ends, if an earlier stage of the model has no conclusive proof.
UNPROVED_STAGE = "is not proved"


def check_step(step: dict[str, Any]) -> dict[str, Any]:
    """Return the step, or raise ValueError if it is not fit to be stored."""
    if not isinstance(step.get("_target_"), str):
        raise ValueError("a step needs a _target_")
    if step["_target_"] == "Spacingd":
        sizes = step.get("pixdim") if isinstance(step.get("pixdim"), list) else [step.get("pixdim")]
        if not sizes or not all(isinstance(mm, int | float) and abs(mm) < 1e3 for mm in sizes):
            raise ValueError("Spacingd needs a pixdim in millimetres")
    return step


def _check_permutation(axes: tuple[int, ...]) -> tuple[int, ...]:
    if sorted(axes) != [0, 1, 2]:
        raise ValueError("must hold 0, 1 and 2")
    return axes


Step = Annotated[dict[str, Any], AfterValidator(check_step)]  # as in a MONAI bundle
Task = Literal["segmentation", "classification"]
Millimetres = Annotated[float, Field(gt=1e-3, lt=1e3)]
Permutation = Annotated[tuple[int, int, int], AfterValidator(_check_permutation)]
LabelValue = Annotated[int, Field(ge=0, le=32767)]
VersionedJsonT = TypeVar("VersionedJsonT", bound="VersionedJson")


class SpecError(MonaiTritonError):
    """A model is described in a way that the engine cannot run."""


class FrozenModel(BaseModel):
    """A value that is read from JSON: it takes no unknown key, and never changes."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def first_fault(error: ValidationError) -> str:
    """Return the key of the first invalid value, and what is wrong with that value."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"


@contextlib.contextmanager
def validating(what: str) -> Iterator[None]:
    """Turn pydantic's error in the block into a `SpecError` that begins with `what`."""
    try:
        yield
    except ValidationError as error:
        raise SpecError(f"{what}: {first_fault(error)}") from error


class VersionedJson(FrozenModel):
    """A JSON file with a format version. It is always written in the newest format."""

    NEWEST: ClassVar[int] = 1
    format_version: PositiveInt = 1

    @classmethod
    def parse(cls: type[VersionedJsonT], text: str | bytes, name: str) -> VersionedJsonT:
        """Read a file's text into the newest format. Errors call the file `name`."""
        try:
            content = json.loads(text)
        except ValueError as error:
            raise SpecError(f"{name} is not JSON: {error}") from error
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > cls.NEWEST:
            raise SpecError(
                f"{name} has format version {version}, but this monai-triton reads up to "
                f"{cls.NEWEST}: upgrade it, and rebuild monai.tar.gz with "
                "`monai-triton-server pack`"
            )
        # Each format has only added keys, so their defaults convert a file of an earlier format:
        # pipeline.json gained `flips` and `folds` in format 2, `parts` in 3, and `as_stored`,
        # `stages` and `cleanup` in 4. export.json gained `network_file` in 2, and the rest in 3.
        with validating(name):
            return cls.model_validate(content).model_copy(update={"format_version": cls.NEWEST})

    def dumps(self) -> str:
        """Return the file's text."""
        text = json.dumps(self.model_dump(mode="json"), indent=2)
        # Lists of numbers read better on one line.
        return re.sub(r"\[\n\s+([-+\de.,\s]+?)\n\s+\]", _one_line, text) + "\n"


def _one_line(match: re.Match[str]) -> str:
    return f"[{' '.join(match[1].split())}]"


class Label(FrozenModel):
    """A value of the mask, or a class, and its name."""

    value: LabelValue
    name: str
    channel: int = Field(default=0, ge=0)  # of MASK; overlapping regions have one each

    def published(self) -> CardLabel:
        """Return the label as a model card and a report list it."""
        return {"value": self.value, "name": self.name, "channel": self.channel}


class InputSpec(FrozenModel):
    """The images that a model takes."""

    channels: tuple[str, ...] = Field(default=("image",), min_length=1)
    spatial_dims: Literal[2, 3] = 3
    modality: str | None = None
    hounsfield: bool = False
    typical_spacing_mm: tuple[Millimetres, Millimetres, Millimetres] = (1.0, 1.0, 1.0)


class NetworkRef(FrozenModel):
    """The Triton model that holds the network, and how to call it."""

    model: str
    input: str = "INPUT__0"
    output: str = "OUTPUT__0"
    out_channels: int = Field(gt=0, le=32767)
    gpu_batch: PositiveInt = 1  # windows in a call on a GPU; on the CPU at most the inferer's
    folds: int = Field(default=1, ge=1, le=100)  # in the one file; the input FOLD picks one

    @property
    def most_windows(self) -> int:
        """The most windows in one call, on any device. `max_batch_size` must be no less."""
        return max(self.gpu_batch, 2)


class StoredPart(FrozenModel):
    """One of several networks that each give some of the labels."""

    preprocessing: tuple[Step, ...]
    values: tuple[LabelValue, ...]  # the label of each class
    inferer: Step | None = None  # None: the pipeline's own inferer
    reduced_scout: bool = False  # the coarse pass may run at a smaller scale
    # How many classes are its own. The others only fill it up to the widest part. None: unknown.
    classes: PositiveInt | None = None


class Vicinity(FrozenModel):
    """Some labels of an earlier stage, by name, and a margin around them."""

    labels: tuple[str, ...] = Field(min_length=1)
    margin_mm: float = Field(default=0, ge=0, lt=1e3)


class StageUse(FrozenModel):
    """What a model takes from one of its earlier stages."""

    crop: Vicinity | None = None  # the model sees only the box around these
    confine: Vicinity | None = None  # the model's labels are erased outside these
    channels: tuple[LabelValue, ...] = ()  # each of these is a further channel of 0 and 1
    whole_if_lost: bool = False  # it sees the whole scan, if its own crop comes out empty
    averaged: bool = False  # its classes' probabilities are averaged with the model's own


class StoredStage(FrozenModel):
    """A whole model that runs first, on the same scan. It calls a network of its own."""

    name: str
    use: StageUse
    pipeline: "PipelineSpec"


class PipelineSpec(VersionedJson):
    """The content of `pipeline.json`. It does not depend on the weights."""

    NEWEST: ClassVar[int] = 4
    format_version: PositiveInt = NEWEST
    task: Task = "segmentation"
    input: InputSpec
    preprocessing: tuple[Step, ...]
    inferer: Step
    network: NetworkRef
    postprocessing: tuple[Step, ...]
    labels: tuple[Label, ...] = Field(min_length=1)
    keep_largest: bool = False
    # A fixed shape means that the mask stays on the network's grid.
    mask_shape: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    flips: tuple[Literal[0, 1, 2], ...] = ()  # each window is also run mirrored along these axes
    # Each part takes the image that `preprocessing` gives and its share of the folds, and is decoded
    # by `postprocessing`. The parts' labels are merged in order, and then go back to the scan's grid.
    parts: tuple[StoredPart, ...] = ()
    as_stored: bool = False  # the model does not reorient, and its owner has confirmed that
    stages: tuple[StoredStage, ...] = ()
    cleanup: tuple[Step, ...] = ()  # of the parts' merged labels

    @property
    def chain(self) -> list["PipelineSpec"]:
        """This spec, and then the chain of each of its stages."""
        return [self, *(spec for stage in self.stages for spec in stage.pipeline.chain)]


class Weights(FrozenModel):
    """Where the weights came from. The `demo` weights were trained on phantoms alone."""

    source: str = "unknown"
    sha256: str | None = None
    demo: bool = False

    def published(self) -> WeightsEntry:
        """Return the weights as a model card and a report name them."""
        return {"source": self.source, "sha256": self.sha256}


class NetworkFile(FrozenModel):
    """The network's file as `add` wrote it."""

    name: str = Field(pattern=r"^model\.\w+$")
    sha256: str


class Compiled(FrozenModel):
    """What a network's file of machine code needs, and how to tell that it works."""

    torch: str  # the release that compiled it
    instruction_sets: tuple[str, ...]  # that the CPU must have, also beside a GPU
    gpu_capability: float | None  # None: it runs on the CPU
    half: bool
    shape: tuple[PositiveInt, ...]  # of every input, channels first
    most_batch: PositiveInt
    sample_scores: tuple[float, ...]  # see `runtimes.probes.gives_recorded_scores`
    portable_file: NetworkFile | None  # the same network for any machine, if torch could write that


class Export(VersionedJson):
    """The content of `export.json`: what `add` learned of the network that it wrote."""

    NEWEST: ClassVar[int] = 3
    format_version: PositiveInt = NEWEST
    weights: Weights = Weights()
    network_version: PositiveInt | None = None
    network_file: NetworkFile | None = None  # None: not recorded, so it cannot be checked
    half_on_gpu: bool = False
    # Input sizes must be multiples of this. None: the network has no fast mode.
    stride: PositiveInt | None = None
    rewrites: tuple[str, ...] = ()
    probe_shape: tuple[PositiveInt, ...] | None = None  # a cheap input that the network takes
    compiled: Compiled | None = None  # a copy of the record in the network's file
    stages: tuple[
        "Export", ...
    ] = ()  # one for each of the pipeline's. `weights` covers theirs too.

    @property
    def chain(self) -> list["Export"]:
        """This record, and then the chain of each of its stages."""
        return [self, *(export for stage in self.stages for export in stage.chain)]

    @property
    def files(self) -> list[NetworkFile]:
        """All the recorded files of the network's version, with the one that Triton loads last."""
        portable = self.compiled.portable_file if self.compiled else None
        return [file for file in (portable, self.network_file) if file]


class About(VersionedJson):
    """The content of `about.json`: what a model's makers say of it. No mask depends on it."""

    title: str | None = None
    citations: tuple[str, ...] = ()
    licence: str | None = None
    regions: tuple[RegionEntry, ...] = ()
    ignore_label: PositiveInt | None = None

    def published(self) -> dict[str, Any]:
        """Return the entries that a report's `method` repeats."""
        return self.model_dump(mode="json", exclude={"format_version"}, exclude_defaults=True)


class Proof(VersionedJson):
    """The content of `proof.json`: how a version compared with its makers' own code."""

    proved: Literal["mask", "scores", "nothing"]
    against: str
    scan: Literal["synthetic", "given"]  # never the file's name, which may be a patient's
    dice: float | None = None
    labels_compared: int = 0
    score_error: float | None = None
    caveats: tuple[str, ...] = ()

    @property
    def is_conclusive(self) -> bool:
        """Whether the networks were shown to be their makers'. A stand-in trainer shows nothing."""
        doubts = (caveat.endswith((STOOD_IN, UNPROVED_STAGE)) for caveat in self.caveats)
        return self.proved != "nothing" and not any(doubts)

    def published(self) -> CardProof:
        """Return the proof as a model card has it."""
        return cast(CardProof, self.model_dump(mode="json", exclude={"format_version"}))
