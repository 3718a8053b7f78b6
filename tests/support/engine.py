"""The engine in this process, with a callable in place of BLS, and stock MONAI on the same steps."""

import monai.inferers
import monai.transforms
import torch
from monai.data import MetaTensor

from monai_triton.core.contract import Limits
from monai_triton_server.engine.observer import Observer
from monai_triton_server.engine.segment import ScanRequest, Segmenter
from monai_triton_server.plan.compiler import compile_plan

CPU = torch.device("cpu")


def changed(spec, **fields):
    return spec.model_copy(update=fields)


def segment(spec, scan, affine, network, export=None, limits=None, observer=None, **request):
    segmenter = Segmenter(compile_plan(spec, export), CPU, limits or Limits())
    scan = torch.as_tensor(scan)
    request = ScanRequest(scan.view(-1, *scan.shape[-3:]), affine, **request)
    return segmenter(request, [network], observer)


class Follower(Observer):
    def __init__(self, patience=None):
        super().__init__()
        self.patience, self.progress = patience, []

    def progressed(self, done, total):
        self.progress.append((done, total))

    def is_cancelled(self):
        return len(self.progress) == self.patience


def warned(result):
    return {warning["code"] for warning in result.warnings}


def built(step, module=monai.transforms, **more):
    arguments = {name: value for name, value in step.items() if name != "_target_"}
    return getattr(module, step["_target_"])(**arguments, **more)


def by_monai(spec, scan, affine, network):
    """The mask that MONAI's own transforms and inferer make."""
    pre = monai.transforms.Compose([built(step) for step in spec.preprocessing])
    data = pre({"image": MetaTensor(scan.clone(), affine=torch.tensor(affine))})
    scores = built(spec.inferer, monai.inferers)(data["image"][None], network)[0]
    data["pred"] = MetaTensor(scores).copy_meta_from(data["image"])
    for step in spec.postprocessing:
        inverts = {"transform": pre, "orig_keys": "image"} if step["_target_"] == "Invertd" else {}
        data = built(step, **inverts)(data)
    return data["pred"].as_tensor().round().to(torch.uint8)


def uneven(windows):
    """Three classes, whose scores depend on the place in the window, so that blending shows."""
    ramp = torch.linspace(-0.2, 0.2, windows.shape[-1], device=windows.device)
    return 4 * torch.cat([1 - windows, windows + ramp, 2.5 * windows - 1.2], 1)


def noise(*shape, high=1.0, low=0.0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * (high - low) + low
