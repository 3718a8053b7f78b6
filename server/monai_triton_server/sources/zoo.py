"""The bundles of MONAI's model zoo, from Hugging Face."""

import re
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.sources import recipes
from monai_triton_server.sources.bundle.source import BundleSource, bundle_in
from monai_triton_server.user_cache import cache_folder


def find(text: str, scratch: Path, trust: bool) -> BundleSource | None:
    """Download the bundle that `NAME` or `NAME@REVISION` stands for."""
    if not (match := re.fullmatch(r"(\w+)(?:@([\w.]+))?", text)):
        return None
    name, revision = match.groups()
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            f"MONAI/{name}",
            revision=revision,
            local_dir=cache_folder() / "zoo" / f"{name}@{revision or 'main'}",
            ignore_patterns=["docs/*", "*.ts", "*.onnx"],
        )
    except Exception as error:
        raise MonaiTritonError(
            f"{name} is not a folder or a recipe ({', '.join(recipes.NAMES)}), and MONAI/{name} "
            f"could not be downloaded from Hugging Face ({type(error).__name__}). Download the "
            "bundle on another machine, and pass its folder or zip."
        ) from error
    return BundleSource.at(name, bundle_in(Path(folder), text), scratch, trust)
