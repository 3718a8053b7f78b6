"""Where a task's weights are: in the user's folder, in TotalSegmentator's, or in its releases."""

import os
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import Say
from monai_triton_server.sources.downloads import fetch_zip
from monai_triton_server.sources.nnunet import folders
from monai_triton_server.sources.totalsegmentator.tasks import TotalSegmentatorTask

RELEASES = "https://github.com/wasserth/TotalSegmentator/releases/download"


def place_in(root: Path, dataset: str) -> Path | None:
    """Return the dataset's folder or zip, if `root` is it or holds it."""
    places = [root / dataset, root / "nnunet/results" / dataset, root / f"{dataset}.zip"]
    return next(filter(Path.exists, [root] if root.stem == dataset else places), None)


def trained_folder(
    task: TotalSegmentatorTask, dataset: str, given: Path | None, say: Say
) -> folders.TrainedFolder:
    """Return one part of a task. It is downloaded only if it is open, and no folder is `given`."""
    home = Path(os.environ.get("TOTALSEG_HOME_DIR") or Path.home() / ".totalsegmentator")
    root = given or Path(os.environ.get("TOTALSEG_WEIGHTS_PATH") or home / "nnunet/results")
    place, url = place_in(root, dataset), f"{RELEASES}/{task.release}/{dataset}.zip"
    if not place and not task.release:
        raise MonaiTritonError(
            f"{task.name} needs a licence from TotalSegmentator's makers, so it is not downloaded, "
            f"and {root} holds no {dataset}. Install it with their totalseg_set_license and "
            f"`totalseg_download_weights -t {task.name}`, or pass its folder as --weights FOLDER."
        )
    if not place and given:
        raise MonaiTritonError(f"{given} holds no {dataset}, as a folder or a zip; it is at {url}")
    say(f"Taking {place or url}.")
    found = [own for own in folders.find(place or fetch_zip(url)) if own.folder.name == task.folder]
    if not found:
        raise MonaiTritonError(f"{place or url} holds no {task.folder} with its plans and its fold")
    return found[0]
