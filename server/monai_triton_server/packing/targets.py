"""What each release of Triton's container needs of a packed environment."""

import re
from dataclasses import dataclass
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError

OLDEST, NEWEST = "24.10", "26.07"


@dataclass(frozen=True)
class TritonRelease:
    """A release of the container, as YY.MM, with or without CUDA."""

    release: str
    cpu: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\d\d\.(0[1-9]|1[0-2])", self.release) or self.release < OLDEST:
            raise ValueError(
                f"--triton takes a release from {OLDEST} on, as YY.MM; got {self.release}"
            )

    @property
    def python(self) -> str:
        """The version of Python that the release's backend was built for."""
        return "3.10" if self.release < "24.11" else "3.12"

    @property
    def takes_numpy_2(self) -> bool:
        """Whether NumPy 2 works. Under it, the Python backend of 24.10 sends empty tensors."""
        return self.release >= "24.11"

    @property
    def glibcxx(self) -> str:
        """The symbol version that the environment's libstdc++ needs, as it hides the container's."""
        return "GLIBCXX_3.4.30" if self.release < "24.11" else "GLIBCXX_3.4.33"

    @property
    def flavour(self) -> str:
        """The name of the target's folder of lock files."""
        device = "cpu" if self.cpu else "cuda12" if self.release < "25.08" else "cuda13"
        return f"py{self.python.replace('.', '')}-{device}"

    @property
    def locks(self) -> Path:
        """The folder of lock files, in the checkout's env/ or in a wheel's copy of that."""
        here = Path(__file__).parent
        for folder in (here / "env", here.parents[2] / "env"):
            if (folder / self.flavour).is_dir():
                return folder / self.flavour
        raise MonaiTritonError(f"the locks for {self.flavour} are missing; reinstall monai-triton")
