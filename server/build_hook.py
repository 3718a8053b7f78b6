"""Compiles the kernels while the package is built, since they are not in the checkout."""

import platform
import runpy
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_ROOT = Path(__file__).parents[1]
_COMPILING = runpy.run_path(str(_ROOT / "server/monai_triton_server/runtimes/native/compiling.py"))


def _lacks_kernels() -> bool:
    """Only the embedded server runs the kernels, and that runs only on Linux on x86-64."""
    serves = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    return serves and not _COMPILING["is_compiled"]()


class PackageHook(BuildHookInterface):  # type: ignore[type-arg]
    """Hatch calls this before it collects the package's files."""

    def dependencies(self) -> list[str]:
        """Ask for the compiler, which is large, only if it has work to do."""
        return [_COMPILING["COMPILER"]] if _lacks_kernels() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Compile the kernels."""
        try:
            if _lacks_kernels():
                _COMPILING["compile_kernels"]()
        except CalledProcessError as error:  # as in a build that may fetch no compiler
            self.app.display_warning(f"Networks will run only in their portable form: {error}")
