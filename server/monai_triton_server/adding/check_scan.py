"""The scan on which `add` proves a model, as files for our pipeline and for the makers' code."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel
import numpy as np
import torch
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.geometry import Affine, permuted
from monai_triton.core.scan import Scan
from monai_triton.core.summary import some
from monai_triton.finding.reading import read_scan
from monai_triton_server.demo.phantom import AIR_HU, centred_affine, make_phantom
from monai_triton_server.engine.geometry.prepare import prepare
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.engine.mask.vicinity import box_around
from monai_triton_server.engine.scores import Network, on_slices
from monai_triton_server.engine.segment import ScanRequest, Segmenter
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.geometric import Reorient
from monai_triton_server.plan.ops.resizing import PermuteAxes
from monai_triton_server.plan.plan import Plan
from monai_triton_server.runtimes import probes

# Uneven, so that resampling has work to do and few of its roundings are ties.
_COARSER = np.array((0.917, 1.063, 1.271))
_STORED_ORDER = "PSL"  # no axis is where RAS has it, and two point the other way
_SPLEEN_MM = (-85, -30, 20)
_SLICES = 7
_ROUNDING_MM = 1e-3


@dataclass(frozen=True)
class CheckScan:
    """The `scan` that our pipeline gets, and a NIfTI file of each channel for the makers' code."""

    scan: Scan
    reference_files: Sequence[Path]
    synthetic: bool

    def rounded_as(self, reference_affine: Affine | None) -> "CheckScan":
        """Return this scan with its affine rounded as the makers' reader did, in any axis order.

        Those last digits settle ties, and would otherwise make the two sides differ on one scan.
        """
        ours, theirs = self.scan.affine, reference_affine
        if ours is None or theirs is None or theirs.shape != ours.shape:
            return self
        affine = theirs @ np.rint(np.linalg.solve(theirs, ours))
        if not np.allclose(affine, ours, rtol=0, atol=_ROUNDING_MM):
            return self  # their reader places the scan elsewhere, which the proof is to show
        return replace(self, scan=replace(self.scan, affine=affine))


def given_scan(plan: Plan, paths: Sequence[Path], order: str | None, folder: Path) -> CheckScan:
    """Read the user's scan. The makers' code gets it as NIfTI, in the stated axis `order`."""
    scan = _read(plan, paths)
    as_they_are = len(paths) == scan.channels and all(
        path.is_file() and path.name.endswith((".nii", ".nii.gz")) for path in paths
    )
    if as_they_are and not order and 1 not in scan.shape:
        return CheckScan(scan, [path.absolute() for path in paths], synthetic=False)
    scan = replace(scan, affine=scan.affine_for_model)
    return CheckScan(scan, _write(plan, scan, order, folder / "theirs"), synthetic=False)


def cropped_scan(
    plan: Plan, paths: Sequence[Path], networks: Sequence[Network], order: str | None, folder: Path
) -> CheckScan:
    """Read the user's scan, and cut it as the plan would. `networks` are those of its stages."""
    scan, remaining = _read(plan, paths), iter(networks)
    scan = replace(scan, affine=scan.affine_for_model)
    assert scan.affine is not None
    voxels = np.array(scan.voxels, np.float32, order="C").reshape(-1, *scan.shape)
    grid, request = (
        Grid(scan.shape, scan.affine),
        ScanRequest(torch.from_numpy(voxels), scan.affine),
    )
    for stage in plan.stages:
        own = [next(remaining) for each in stage.plan.chain for _ in each.networks]
        if stage.crop:
            found = Segmenter(stage.plan, torch.device("cpu"))(request, own).mask
            if not (box := box_around(Mask(found, grid), stage.crop)):
                names = some([label.name for label in stage.crop.labels])
                raise MonaiTritonError(
                    f"{stage.name} finds no {names} in {scan.name}; give --check-scan another scan"
                )
            grid = grid.boxed([(side.start, side.stop) for side in box])
            scan = replace(scan, voxels=voxels[(slice(None), *box)], affine=grid.affine)
    return CheckScan(scan, _write(plan, scan, order, folder / "theirs"), synthetic=False)


def synthetic_scan(
    plan: Plan, size: Sequence[int], network: Network, order: str | None, folder: Path
) -> CheckScan:
    """Make a scan of the phantom's left abdomen, for a network whose input has this `size`."""
    scans = [_phantom(plan, shape) for shape in _shapes(plan, size)]
    made = next((scan for scan in scans[:-1] if _suits(plan, scan, network)), scans[-1])
    reordering = _STORED_ORDER if plan.any_axis_order else None
    files = _write(plan, made, reordering, folder / "ours")
    scan = replace(_read(plan, files), name="a synthetic scan")
    for_reference = _write(plan, scan, order, folder / "theirs") if order else files
    return CheckScan(scan, for_reference, synthetic=True)


def _read(plan: Plan, paths: Sequence[Path]) -> Scan:
    flat = plan.takes_2d or plan.input.spatial_dims == 2
    scan = read_scan(list(paths), limits=Limits(min_depth=1 if flat else 2))
    return scan if scan.affine is not None else replace(scan, affine=np.eye(4))


def _shapes(plan: Plan, size: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield shapes on the network's grid. The first has no two sides alike; any network takes the last."""
    tiling, sides = plan.parts[0].tiling, list(size)
    if tiling.window:  # a little more than one window, so that two are blended
        sides = [math.ceil(n * f) for n, f in zip(size, (1.3, 0.95, 0.85), strict=False)]
    uneven = list(sides)
    for axis in range(len(sides)):
        while uneven[axis] in uneven[:axis]:
            uneven[axis] += 3 if tiling.window else 16
    for shape in [uneven] if tiling.window else [uneven, sides]:
        if len(shape) == 2:
            axis = 2 if tiling.slice_axis is None else tiling.slice_axis
            shape.insert(axis, 1 if plan.input.spatial_dims == 2 else _SLICES)
        yield tuple(shape)


def _phantom(plan: Plan, shape: tuple[int, ...]) -> Scan:
    """Make a phantom in the network's axis order, which has this shape once it is resampled."""
    ops, spacing_mm = plan.parts[0].prepare, _COARSER * max(1.5, 90 / max(shape))
    for op in (op for op in reversed(ops) if isinstance(op, PermuteAxes)):
        shape = tuple(shape[op.axes.index(axis)] for axis in range(3))
    if target_mm := plan.working_spacing_mm:
        steps = np.array(shape) - 1
        scan_steps = np.maximum(np.rint(steps / _COARSER), 1)
        shape = tuple(int(n) + 1 for n in scan_steps)
        spacing_mm = np.array(target_mm) * steps / scan_steps
    turns = (op.axcodes for op in ops if isinstance(op, Reorient))
    order = next(turns, "RAS") if plan.any_axis_order else _STORED_ORDER
    axes, signs = axcodes2ornt("LAS" if 1 in shape else order).astype(int).T
    affine = permuted(np.eye(4), axes) @ centred_affine(shape, spacing_mm * signs)
    affine[:3, 3] += _SPLEEN_MM
    voxels = make_phantom(0, shape, affine).voxels.astype(np.float32)
    if not plan.input.hounsfield:
        voxels = (voxels.clip(AIR_HU / 5, None) - AIR_HU / 5) * 2
    if plan.takes_bytes:
        voxels = (voxels / 3).clip(0, 255)
    channels = range(len(plan.input.channels))
    contrasts = np.stack([np.roll(voxels, 3 * channel, 0) for channel in channels])
    if plan.fills_nan:
        contrasts[:, :2, :3] = np.nan
    return Scan(contrasts, affine)


@torch.no_grad()
def _suits(plan: Plan, scan: Scan, network: Network) -> bool:
    """Whether the network takes this scan. One that gets a whole image may take only some sizes."""
    assert scan.affine is not None
    voxels, part = torch.from_numpy(scan.voxels), plan.parts[0]
    if plan.task == "classification" and plan.input.spatial_dims == 2:
        voxels = voxels[..., 0]
    prepared = prepare(part.prepare, voxels, Grid(tuple(voxels.shape[1:]), scan.affine))
    whole = on_slices(network, part.tiling.slice_axis)
    return prepared is not None and probes.attempt(whole, prepared.image[None]) is not None


def _write(plan: Plan, scan: Scan, order: str | None, folder: Path) -> list[Path]:
    folder.mkdir(parents=True)
    files = []
    for number, voxels in enumerate(np.asarray(scan.voxels, np.float32).reshape(-1, *scan.shape)):
        flat = plan.input.spatial_dims == 2
        image = nibabel.Nifti1Image(voxels[..., 0] if flat else voxels, scan.affine)
        if order:
            reordering = ornt_transform(io_orientation(scan.affine), axcodes2ornt(order.upper()))
            image = image.as_reoriented(reordering)
        files.append(folder / f"channel{number}.nii")
        nibabel.save(image, files[-1])
    return files
