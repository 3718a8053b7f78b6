"""What can be shown of the GPU path without a GPU."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from monai_triton_server.engine.geometry.prepare import prepare
from monai_triton_server.engine.mask.operations import outline
from monai_triton_server.engine.mask.restore import SlabRestore
from monai_triton_server.engine.tiling import survey
from monai_triton_server.engine.tiling.blend import blend
from monai_triton_server.engine.tiling.partition import Partition
from monai_triton_server.engine.tiling.windows import Windows, run_windows
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.focus import Structure
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.labels import LabelPlace
from monai_triton_server.plan.tiling import Tiling
from tests.support.engine import changed, segment

META = torch.device("meta")
# For one label, one slab and an organ that the coarse pass saw; docs/project/architecture.md states them.
WAIT_BUDGETS = {"exact": 11, "fast": 12, "focused": 16}
GPU_BATCH = 16  # with fewer windows at a time, focused mode takes more rounds


class OneDevice(TorchDispatchMode):
    """Some meta kernels accept a CPU operand that CUDA's would refuse."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [
            t
            for t in torch.utils._pytree.tree_leaves((args, kwargs))
            if isinstance(t, torch.Tensor)
        ]
        assert len({t.device for t in tensors if t.ndim}) <= 1, func
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("mode", ["constant", "gaussian"])
def test_the_stages_make_no_tensor_on_the_host(spec, demo_repository, mode):
    network = torch.jit.load(demo_repository / "segmentation_3d/1/model.pt", map_location=META)
    scan = torch.empty(1, 40, 200, 190, device=META)
    (part,) = compile_plan(spec).parts
    grid = Grid(scan.shape[1:], np.diag([0.9, -0.8, 3, 1])[:, [2, 1, 0, 3]])
    with OneDevice():
        prepared = prepare(part.prepare, scan, grid)
        image, mask = prepared.image, torch.zeros_like(scan, dtype=torch.uint8)
        windows = Windows.over(image.shape[1:], Tiling(roi_size=96, mode=mode))
        back = prepared.linear_way_back()
        restore = SlabRestore(back, windows.axis, part.decode.streamed, mask)
        for first, scores in blend(run_windows(image, windows, network, 4), windows, 2, META):
            restore.restore(first, scores, tuple(slice(0, n) for n in scores.shape[1:]))
        contour = outline(mask[0])
    assert (contour.device, contour.shape) == (META, scan.shape[1:])


class Waits(TorchDispatchMode):
    """Records what would wait for a GPU or copy from it, with the number of values."""

    WAITING = (
        "_local_scalar_dense",
        "item",
        "nonzero",
        "masked_select",
        "unique",
        "bincount",
        "equal",
        "is_nonzero",
    )

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.split(".")[0]
        by_mask = name.startswith("index") and any(
            getattr(i, "dtype", 0) == torch.bool for i in torch.utils._pytree.tree_leaves(args[1:2])
        )
        if name in self.WAITING or by_mask:
            self.sizes.append(args[0].numel())
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("mode", WAIT_BUDGETS)
def test_waits_are_few_and_small_and_do_not_grow_with_the_windows(
    spec, export, network, flank, monkeypatch, mode
):
    counts, windows, scan = [], [], torch.from_numpy(flank.voxels)[None]
    # CuPy's on a GPU; the GPU tests cover it.
    monkeypatch.setattr(
        "monai_triton_server.engine.mask.operations.largest_component", lambda inside: inside
    )
    monkeypatch.setattr("monai_triton_server.engine.passes.batch_size", lambda *_: GPU_BATCH)
    monkeypatch.setattr(
        "monai_triton_server.engine.tiling.survey.components", lambda inside: (inside.int(), 1)
    )
    for roi in (64, 48) if mode == "focused" else (96, 64):
        sized = changed(spec, inferer=spec.inferer | {"roi_size": roi})
        waits = Waits()
        with monkeypatch.context() as patch, waits:
            # On the CPU, .cpu() dispatches nothing, so it is counted here; and whatever leaves
            # torch must have come through it, but for MONAI's affine, which is always on the host.
            copied = []
            patch.setattr(
                torch.Tensor,
                "cpu",
                lambda t, w=waits, c=copied: (w.sizes.append(t.numel()), c.append(t), t)[2],
            )
            for name in ("numpy", "tolist"):
                patch.setattr(
                    torch.Tensor, name, only_after_cpu(getattr(torch.Tensor, name), copied)
                )
            result = segment(sized, scan, flank.affine, network, export, mode=mode, contour=True)
        assert result.mask.any() and result.mode == mode
        assert max(waits.sizes) < 1000, "no volume returns to the host"
        counts.append(len(waits.sizes))
        windows.append(result.windows["run"])
    assert 0 < min(counts) <= max(counts) <= WAIT_BUDGETS[mode]
    assert abs(counts[0] - counts[1]) <= (mode == "focused"), "which waits once a round"
    assert windows[1] >= {"exact": 4, "fast": 1, "focused": 1.5}[mode] * windows[0]


def only_after_cpu(method, copied):
    def checked(tensor, *args, **kwargs):
        assert tensor.shape == (4, 4) or any(tensor is t for t in copied)
        return method(tensor, *args, **kwargs)

    return checked


@pytest.mark.parametrize("mode", ["constant", "gaussian"])
def test_focused_modes_survey_makes_no_tensor_on_the_host(monkeypatch, mode):
    monkeypatch.setattr(survey, "components", lambda inside: (inside.int(), 1))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda t: torch.zeros(t.shape))
    windows = Windows.over((50, 41, 20), Tiling(roi_size=24, mode=mode))
    cells, scores = Partition(windows), torch.empty(3, 24, 24, 24, device=META)
    structures = [Structure((1,), LabelPlace(0, 1)), Structure((2,))]
    with OneDevice():
        seen = survey.Survey(windows, cells, structures, None, (2, 2, 2), META)
        seen.add_coarse(Windows((34, 28, 14), (24,) * 3, (), windows.tiling), (5, 2, -5), scores)
        seen.add_window(windows.starts[-1], scores)
        assert len(seen.sightings()) == len(seen.voxels_in(cells.under(seen.ran))) == 2
