"""Fetches the viewer's script while the package is built, so that it then works offline."""

import runpy
from http.client import HTTPException
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ViewerHook(BuildHookInterface):  # type: ignore[type-arg]
    """A build hook that only warns if the download fails, since only `review` needs the script."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Fetch the script. Hatch calls this before it collects the package's files."""
        try:
            runpy.run_path(str(Path(__file__).with_name("viewer.py")))["script"]()
        except (OSError, HTTPException) as error:
            self.app.display_warning(f"NiiVue is left for the first review to fetch: {error}")
