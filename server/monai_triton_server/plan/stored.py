"""A version's records: what the model does, what its network is, and how it was proved."""

import json
import re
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
# Our name for nnU-Net's inferer.
EVEN_WINDOWS = "EvenWindows"
# How a proof's caveat ends, if nnU-Net lacked the class of a trainer that we do not know.
STOOD_IN = "and ran as nnUNetTrainer"


def check_step(step: dict[str, Any]) -> dict[str, Any]:
    """The step, if it can be stored."""
    if not isinstance(step.get("_target_"), str):
        raise ValueError("a step needs a _target_")
    if step["_target_"] == "Spacingd":
        sizes = step.get("pixdim") if isinstance(step.get("pixdim"), list) else [step.get("pixdim")]
        if not sizes or not all(isinstance(mm, int | float) and abs(mm) < 1e3 for mm in sizes):
            raise ValueError("Spacingd needs a pixdim in millimetres")
    return step


Step = Annotated[dict[str, Any], AfterValidator(check_step)]  # as in a MONAI bundle
Task = Literal["segmentation", "classification"]
Millimetres = Annotated[float, Field(gt=1e-3, lt=1e3)]
VersionedJsonT = TypeVar("VersionedJsonT", bound="VersionedJson")


class SpecError(MonaiTritonError):
    """A model's description is one that this engine cannot run."""


class FrozenModel(BaseModel):
    """A value that is read from JSON: it takes no unknown key, and never changes."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def first_fault(error: ValidationError) -> str:
    """Where it is, and what is wrong there."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"


class VersionedJson(FrozenModel):
    """A JSON file with a format version. Older ones than the newest still open."""

    NEWEST: ClassVar[int] = 1
    format_version: PositiveInt = 1

    @classmethod
    def parse(cls: type[VersionedJsonT], text: str, name: str) -> VersionedJsonT:
        """Read a file's text. Errors call the file `name`."""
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
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise SpecError(f"{name}: {first_fault(error)}") from error

    def dumps(self) -> str:
        """The file's text."""
        text = json.dumps(self._content(), indent=2)
        # Lists of numbers read better on one line.
        return re.sub(r"\[\n\s+([-+\de.,\s]+?)\n\s+\]", _one_line, text) + "\n"

    def _content(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def _one_line(match: re.Match[str]) -> str:
    return f"[{' '.join(match[1].split())}]"


class Label(FrozenModel):
    """A value of the mask, or a class, and its name."""

    value: int = Field(ge=0, le=32767)
    name: str
    channel: int = Field(default=0, ge=0)  # of MASK; overlapping regions have one each

    def published(self) -> CardLabel:
        """As a card and a report name it."""
        return {"value": self.value, "name": self.name, "channel": self.channel}


class InputSpec(FrozenModel):
    """The images that a model takes."""

    channels: tuple[str, ...] = Field(default=("image",), min_length=1)
    spatial_dims: Literal[2, 3] = 3
    modality: str | None = None
    hounsfield: bool = False
    typical_spacing_mm: tuple[Millimetres, Millimetres, Millimetres] = (1.0, 1.0, 1.0)


class NetworkRef(FrozenModel):
    """The model that holds the network, and how to call it."""

    model: str
    input: str = "INPUT__0"
    output: str = "OUTPUT__0"
    out_channels: int = Field(gt=0, le=32767)
    gpu_batch: PositiveInt = 1  # windows in a call on a GPU; on the CPU at most the inferer's
    folds: int = Field(default=1, ge=1, le=100)  # in its file, of which the input FOLD chooses

    @property
    def most_windows(self) -> int:
        """In one call, on any device. The network's `max_batch_size` must be no less."""
        return max(self.gpu_batch, 2)


class StoredPart(FrozenModel):
    """One of several networks that each give some of the labels."""

    preprocessing: tuple[Step, ...]
    values: tuple[Annotated[int, Field(ge=0, le=32767)], ...]  # the label of each class
    inferer: Step | None = None  # None: the model's
    reduced_scout: bool = False  # its labels are whole organs, which show at a smaller scale too


class PipelineSpec(VersionedJson):
    """The content of `pipeline.json`. It does not depend on the weights."""

    NEWEST: ClassVar[int] = 4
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
    # Each takes the image that `preprocessing` gives and its share of the folds, and is decoded by
    # `postprocessing`. Their labels are merged in order, and go back to the scan's grid as labels.
    parts: tuple[StoredPart, ...] = ()
    as_stored: bool = False  # it does not reorient, and its owner has said that this is right

    def _content(self) -> dict[str, Any]:
        """In the oldest format that can say it, so that an older monai.tar.gz goes on serving it."""
        content = super()._content()
        if content.pop("as_stored"):
            return content | {"as_stored": True, "format_version": 4}
        if self.parts or self.inferer["_target_"] == EVEN_WINDOWS:
            return content | {"format_version": 3}
        del content["parts"]
        if self.flips or self.network.folds > 1:
            return content | {"format_version": 2}
        del content["flips"], content["network"]["folds"]
        return content


class Weights(FrozenModel):
    """Where the weights came from. `demo` ones know only phantoms."""

    source: str = "unknown"
    sha256: str | None = None
    demo: bool = False

    def published(self) -> WeightsEntry:
        """As a card and a report name them."""
        return {"source": self.source, "sha256": self.sha256}


class NetworkFile(FrozenModel):
    """The network's file as `add` wrote it."""

    name: str = Field(pattern=r"^model\.\w+$")
    sha256: str


class Export(VersionedJson):
    """The content of `export.json`: what `add` learned of the network that it wrote."""

    NEWEST: ClassVar[int] = 2
    format_version: PositiveInt = NEWEST
    weights: Weights = Weights()
    network_version: PositiveInt | None = None
    network_file: NetworkFile | None = None  # format 1 does not record it
    half_on_gpu: bool = False
    # Input sizes must be multiples of this. None: the network has no fast mode.
    stride: PositiveInt | None = None
    rewrites: tuple[str, ...] = ()
    probe_shape: tuple[PositiveInt, ...] | None = None  # a cheap input that the network takes


class About(VersionedJson):
    """The content of `about.json`: what a model's makers say of it. No mask depends on it."""

    title: str | None = None
    citations: tuple[str, ...] = ()
    licence: str | None = None
    regions: tuple[RegionEntry, ...] = ()
    ignore_label: PositiveInt | None = None

    def published(self) -> dict[str, Any]:
        """As a report's `method` has it."""
        return self.model_dump(mode="json", exclude={"format_version"}, exclude_defaults=True)


class Proof(VersionedJson):
    """The content of `proof.json`: how a version compared with its makers' own code."""

    proved: Literal["mask", "scores", "nothing"]
    against: str
    scan: Literal["synthetic", "given"]  # never its name, which may be a patient's
    dice: float | None = None
    labels_compared: int = 0
    score_error: float | None = None
    caveats: tuple[str, ...] = ()

    @property
    def is_conclusive(self) -> bool:
        """Whether it shows that the networks are their makers'. Another trainer's class cannot."""
        return self.proved != "nothing" and not any(c.endswith(STOOD_IN) for c in self.caveats)

    def published(self) -> CardProof:
        """As a card has it."""
        return cast(CardProof, self.model_dump(mode="json", exclude={"format_version"}))
