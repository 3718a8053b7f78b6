"""Run the exported pair and its source's reference on one scan, and compare."""

import nibabel
import numpy as np
import torch
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.geometry import Affine
from monai_triton.core.scan import Scan
from monai_triton_server.demo.phantom import AIR_HU, centred_affine, make_phantom
from monai_triton_server.engine.classify import Classifier
from monai_triton_server.engine.mask.agreement import dice
from monai_triton_server.engine.scores import Network
from monai_triton_server.engine.segment import Request, Segmenter
from monai_triton_server.messages import Say, explained
from monai_triton_server.plan.ops.geometric import Reorient
from monai_triton_server.plan.plan import Plan
from monai_triton_server.sources.base import Reference, Voxels

_MIN_DICE = 0.99
_MAX_PROBABILITY_ERROR = 1e-3
_MIN_VOXELS = 200  # in a smaller label, a few ties decide the score


def synthetic_scan(plan: Plan, size: tuple[int, ...]) -> Scan:
    """The left of the phantom's abdomen, in a little more than one window."""
    window = (*size, 2)[:3]
    # Uneven factors, so that resampling has work to do and few of its roundings are ties.
    coarser = np.array((0.917, 1.063, 1.271) if plan.spacing_mm else (1, 1, 1))
    wider = (1.3, 1, 1) if plan.spacing_mm else (1, 1, 1)
    shape = tuple(int(n) for n in np.array(window) * wider / coarser)
    affine = centred_affine(shape, coarser * (plan.spacing_mm or 1.5), (-85, -30, 20))
    voxels = make_phantom(0, shape, affine).voxels.astype(np.float32)
    if not plan.input.hounsfield:
        voxels = (voxels.clip(AIR_HU / 5, None) - AIR_HU / 5) * 2
    contrasts = [np.roll(voxels, 3 * channel, 0) for channel in range(len(plan.input.channels))]
    return Scan(np.stack(contrasts) if len(contrasts) > 1 else voxels, affine, "a synthetic scan")


def prove(plan: Plan, network: Network, stock: Reference, scan: Scan, say: Say) -> None:
    """Say how well each mode agrees with stock MONAI. Raises if exact mode does not."""
    voxels, affine = _in_trained_order(plan, scan)
    if plan.task == "classification":
        image = voxels[..., 0].copy() if plan.input.spatial_dims == 2 else voxels
        say(f"{_compare_classes(plan, network, stock, image, affine)} on {scan.name}.")
        return
    with explained(f"stock MONAI cannot run the bundle on {scan.name}"):
        expected = stock.mask(voxels, affine, on_scan=not plan.mask_shape)
    segmenter = Segmenter(plan, torch.device("cpu"))
    for mode in plan.modes:
        request = Request(torch.from_numpy(voxels), affine, mode, keep_largest=plan.filters_itself)
        with explained(f"the exported pipeline cannot run on {scan.name}"):
            result = segmenter(request, [network])
        scores = _dice_by_label(plan, result.mask.numpy(), expected)
        if not scores:
            say(
                f"{mode}: neither this nor stock MONAI finds anything in {scan.name}, which shows "
                "little; pass a real one with --check-scan."
            )
            continue
        worst = min(scores, key=lambda name: scores[name])
        say(
            f"{mode}: Dice {scores[worst]:.4f} with stock MONAI on {scan.name} "
            f"({worst}{f', the lowest of {len(scores)} labels' if len(scores) > 1 else ''})"
            f"{'' if result.mode == mode else ', after falling back to exact windows'}."
        )
        if mode == "exact" and scores[worst] < _MIN_DICE:
            raise MonaiTritonError(
                f"the exported model disagrees with stock MONAI on {worst} (Dice "
                f"{scores[worst]:.4f}), so it was not added"
            )


@torch.inference_mode()
def _compare_classes(
    plan: Plan, network: Network, stock: Reference, image: Voxels, affine: Affine
) -> str:
    with explained("the bundle cannot be checked"):
        classifier = Classifier(plan, torch.device("cpu"))
        prepared = classifier.prepare(torch.from_numpy(image), affine)
        found = classifier.read(network(prepared[None])[0]).probabilities
        expected = classifier.read(stock.scores(image, affine)).probabilities
    apart = max(abs(found[name] - probability) for name, probability in expected.items())
    if not apart <= _MAX_PROBABILITY_ERROR:
        raise MonaiTritonError(
            f"the exported model's probabilities are up to {apart:.2g} from stock MONAI's, so it was not added"
        )
    return f"The probabilities are within {apart:.1g} of stock MONAI's"


def _in_trained_order(plan: Plan, scan: Scan) -> tuple[Voxels, Affine]:
    """With --axis-order the pipeline reorients and the bundle does not, so do it for both."""
    voxels = np.asarray(scan.voxels, dtype=np.float32)
    image = nibabel.Nifti1Image(np.moveaxis(voxels.reshape(-1, *scan.shape), 0, -1), scan.affine)
    turns = (op.axcodes for op in plan.parts[0].prepare if isinstance(op, Reorient))
    if axcodes := next(turns, None):
        turn = ornt_transform(io_orientation(scan.affine), axcodes2ornt(axcodes))
        image = image.as_reoriented(turn)
    return np.ascontiguousarray(np.moveaxis(np.asarray(image.dataobj), -1, 0)), image.affine


def _dice_by_label(plan: Plan, found: Voxels, expected: Voxels) -> dict[str, float]:
    scores = {}
    for label in plan.labels:
        ours, theirs = (mask[label.channel] == label.value for mask in (found, expected))
        if max(ours.sum(), theirs.sum()) >= _MIN_VOXELS:
            scores[label.name] = dice(ours, theirs)
    return scores
