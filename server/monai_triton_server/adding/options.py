"""The options of `add`."""

from dataclasses import dataclass, field
from pathlib import Path

from monai_triton_server.repository.configs import ServingOptions
from monai_triton_server.sources.base import SourceOptions


@dataclass(frozen=True)
class AddOptions(SourceOptions):
    """The options of the `add` command, whose help explains them."""

    name: str | None = None
    network_name: str | None = None
    keep_largest: bool = False
    input_type: str = "fp32"
    runtime: str = "torchscript"
    axis_order: str | None = None
    like: Path | None = None
    trust: bool = False
    file_endpoint: bool = False
    check: bool = True
    check_scan: tuple[Path, ...] = ()
    serving: ServingOptions = field(default_factory=ServingOptions)
