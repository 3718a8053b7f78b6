"""Models whose masks are known to the voxel, since each label is a range of values."""

import nibabel
import numpy as np
import torch

from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.demo.phantom import Phantom

AFFINE = nibabel.affines.from_matvec(np.diag([-4.0, 3, 5]), (40, 30, -20))
ORGAN = np.s_[10:18, 12:20, 8:14]
_YAML = """
network: {name}.ts
modality: CT
transforms:
  - Orientationd: {{axcodes: RAS}}
window: {{roi_size: [16, 16, 16], overlap: 0}}
labels: {labels}
"""


def written(folder, name, starts, more=""):
    """A YAML file. `starts` has the value from which each label, by name, takes over from the last."""
    network = torch.nn.Conv3d(1, len(starts) + 1, 1).requires_grad_(False)
    network.weight[:, 0, 0, 0, 0] = torch.arange(len(starts) + 1)
    network.bias.copy_(-torch.tensor([0, *starts.values()]).cumsum(0))
    folder.mkdir(parents=True, exist_ok=True)
    torch.jit.script(network.eval()).save(folder / f"{name}.ts")
    text = _YAML.format(name=name, labels=dict(enumerate(starts, 1)))
    (folder / f"{name}.yaml").write_text(text + more)
    return folder / f"{name}.yaml"


def added(repository, name, starts, more="", **options):
    """Gives what `add` said."""
    file, said = written(repository.with_name("sources"), name, starts, more), []
    add(str(file), repository, AddOptions(**{"check": False} | options), said.append)
    return "\n".join(said)


def body(organ=True):
    """Air, fat, an organ of 100, and two spots of 300: one in the organ, and one far from it."""
    voxels = np.full((36, 34, 24), -1000, np.int16)
    voxels[2:-2, 2:-2] = -60 - np.arange(24)
    voxels[28:31, 26:29, 18:21] = 300
    if organ:
        voxels[ORGAN] = 100
        voxels[12:15, 14:17, 10:12] = 300
    return Phantom(voxels, voxels == 100, AFFINE)
