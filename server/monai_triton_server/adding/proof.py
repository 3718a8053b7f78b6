"""Compare what we serve for a scan with what the model's makers' own code made of it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import ResampleToMatch
from numpy.typing import NDArray
from typing_extensions import override

from monai_triton.core.contract import format_shape
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.geometry import Affine, same_grid
from monai_triton.core.report import Mode
from monai_triton.core.scan import Scan
from monai_triton.core.summary import some
from monai_triton_server.adding.check_scan import CheckScan
from monai_triton_server.engine.classify import Classifier
from monai_triton_server.engine.geometry.boxes import Box, crop
from monai_triton_server.engine.mask.agreement import dice
from monai_triton_server.engine.observer import Observer
from monai_triton_server.engine.scores import Network
from monai_triton_server.engine.segment import ScanRequest, SegmentedScan, Segmenter
from monai_triton_server.messages import Say, explained
from monai_triton_server.plan.plan import Plan
from monai_triton_server.plan.stored import Proof
from monai_triton_server.sources.references import ReferenceResult, ScoreSample

_MIN_DICE = 0.99
_MIN_VOXELS = 200  # in a smaller label, a few ties decide the score
_MAX_SCORE_ERROR = 0.01  # root mean square, as a share of how much the scores vary over the scan
_MAX_PROBABILITY_ERROR = 1e-3
_TIE = 1e-3  # in voxels: above the rounding of an affine that a NIfTI file holds
_SMALL = "the smaller labels together"
_CPU = torch.device("cpu")

Labels = NDArray[Any]  # channels first


@dataclass(frozen=True)
class ProofComparison:
    """Compares the exported `networks`, run in their plan, with the makers' result on one scan."""

    plan: Plan
    networks: Sequence[Network]
    reference: ReferenceResult
    check_scan: CheckScan
    say: Say

    def prove(self) -> Proof:
        """Say what agrees, and what this scan cannot show. Raises if anything disagrees."""
        found = self._masks() if self.plan.task == "segmentation" else self._classes()
        return Proof(
            against=self.reference.runner,
            scan="synthetic" if self.check_scan.synthetic else "given",
            caveats=self.reference.caveats,
            **found,
        )

    @property
    def _with_reference(self) -> str:
        return f"with {self.reference.runner} on {self.check_scan.scan.name}"

    def _refusal(self, cause: str) -> MonaiTritonError:
        caveats = "".join(f" Note: {caveat}." for caveat in self.reference.caveats)
        return MonaiTritonError(
            f"the exported model disagrees {self._with_reference}: {cause}. It was not added.{caveats}"
        )

    def _masks(self) -> dict[str, Any]:
        assert isinstance(self.reference.result, Path)
        sampler = _ScoreSampler(self.reference.scores)
        ours = self._segment("exact", sampler).mask.numpy()
        expected = _read_mask(self.reference.result, self.plan, self.check_scan.scan, ours)
        if expected.shape != ours.shape:
            shapes = f"{format_shape(ours.shape)}, and theirs {format_shape(expected.shape)}"
            raise self._refusal(f"its mask is {shapes}")
        known = {0, *(label.value for label in self.plan.labels)}
        if unknown := sorted(set(np.unique(expected).tolist()) - known):
            raise self._refusal(f"their mask has the values {some(list(map(str, unknown)))}")
        agreement = _dice_by_label(self.plan, ours, expected)
        worst = min(agreement, key=agreement.__getitem__, default="")
        if agreement and agreement[worst] < _MIN_DICE:
            raise self._refusal(f"the Dice of {worst} is {agreement[worst]:.4f}")
        error = self._score_error(sampler)
        scores = f"the network's scores agree within {max(error or 0, 1e-7):.1g} of their spread"
        if not agreement:
            proved = (
                "Nothing was proved."
                if error is None
                else f"Compared {self._with_reference}, {scores}. The post-processing, the labels and "
                "the way back to the scan are not proved."
            )
            self.say(
                f"Warning: both masks are empty or uniform, which proves nothing. {proved} Add it "
                "again with --check-scan and a scan in which the model finds something."
            )
            return {"proved": "nothing" if error is None else "scores", "score_error": error}
        count, total = len(agreement.keys() - {_SMALL}), len(self.plan.labels)
        lowest = f", the lowest of the {count} of {total} labels that it shows" if total > 1 else ""
        self.say(
            f"exact: Dice {agreement[worst]:.4f} {self._with_reference} ({worst}{lowest})"
            + ("." if error is None else f"; {scores}.")
        )
        if "fast" in self.plan.modes:
            fast = self._segment("fast", Observer())
            if scored := _dice_by_label(self.plan, fast.mask.numpy(), expected):
                fell = "" if fast.mode == "fast" else f", after falling back to {fast.mode} windows"
                self.say(f"fast: Dice {min(scored.values()):.4f}{fell}.")
        found = {"dice": round(agreement[worst], 5), "labels_compared": count}
        return {"proved": "mask", "score_error": error, **found}

    def _segment(self, mode: Mode, observer: Observer) -> SegmentedScan:
        scan = self.check_scan.scan
        filters = self.plan.filters_itself
        request = ScanRequest(_voxels(scan), scan.affine, mode, keep_largest=filters)
        with explained(f"the exported pipeline cannot run on {scan.name}"):
            return Segmenter(self.plan, _CPU)(request, self.networks, observer)

    def _score_error(self, sampler: "_ScoreSampler") -> float | None:
        """Return the scores' relative error, or None if they are missing or the same everywhere."""
        theirs, part = self.reference.scores, self.plan.parts[0]
        if theirs is None or not any(sampler.shape):
            return None
        shape = (*theirs.shape, 1)[:3]
        if tuple(sampler.shape) != shape:
            sizes = f"{format_shape(sampler.shape)} voxels, and theirs {format_shape(shape)}"
            raise self._refusal(f"its network gets {sizes}")
        expected = np.average(theirs.values, 0, part.shares).reshape(sampler.sums.shape)
        ours = sampler.sums.numpy() / (len(part.networks) if part.ensemble else 1)
        size = _rms(expected)
        spread = _rms(expected - expected.mean((1, 2, 3), keepdims=True))
        error = _rms(ours - expected) / max(spread, 1e-3 * size, 1e-30)
        if not error <= _MAX_SCORE_ERROR:
            raise self._refusal(f"the network's scores differ by {error:.2g} of their spread")
        return float(f"{error:.2g}") if spread > 1e-3 * size else None

    @torch.inference_mode()
    def _classes(self) -> dict[str, Any]:
        scan, classifier = self.check_scan.scan, Classifier(self.plan, _CPU)
        image = _voxels(scan)[..., 0] if self.plan.input.spatial_dims == 2 else _voxels(scan)
        assert scan.affine is not None and self.reference.scores
        with explained(f"the exported pipeline cannot run on {scan.name}"):
            scores = self.networks[0](classifier.prepare(image, scan.affine)[None])[0]
        found = np.array([*classifier.read(scores).probabilities.values()])
        raw, final = self.reference.scores.values[0], np.ravel(np.asarray(self.reference.result))
        expected = np.array([*classifier.read(torch.from_numpy(raw)).probabilities.values()])
        # Their final output, unless it is raw scores or a label.
        if self.plan.parts[0].decode.ops and final.shape == raw.shape and (final % 1).any():
            expected[-len(final) :] = final
        apart = float(np.abs(found - expected).max())
        error = _rms(scores.numpy() - raw) / max(_rms(raw), 1e-30)
        if not (apart <= _MAX_PROBABILITY_ERROR and error <= _MAX_SCORE_ERROR):
            raise self._refusal(
                f"the probabilities differ by {apart:.2g}, and the scores by {error:.2g}"
            )
        self.say(f"The probabilities agree within {max(apart, 1e-7):.1g} {self._with_reference}.")
        return {"proved": "scores", "score_error": float(f"{error:.2g}")}


class _ScoreSampler(Observer):
    """Adds up our scores at the voxels where the makers' scores were sampled."""

    def __init__(self, theirs: ScoreSample | None) -> None:
        super().__init__()
        self._step = theirs.step if theirs else 1
        self.sums = torch.zeros((*theirs.values.shape[1:], 1)[:4] if theirs else (0,) * 4)
        self.shape = [0, 0, 0]  # of our network's grid

    @override
    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        self.shape = [max(size, side.stop) for size, side in zip(self.shape, box, strict=True)]
        step = self._step
        sample = crop(scores, tuple(slice(-side.start % step, None, step) for side in box))
        target = crop(self.sums, tuple(slice(-(-s.start // step), -(-s.stop // step)) for s in box))
        if target.shape == sample.shape:  # or else the grids differ, which `shape` shows
            target.add_(sample)


def _rms(values: NDArray[Any]) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def _voxels(scan: Scan) -> torch.Tensor:
    return torch.from_numpy(np.array(scan.voxels, np.float32, order="C")).view(-1, *scan.shape)


def _dice_by_label(plan: Plan, found: Labels, expected: Labels) -> dict[str, float]:
    """Return each label's Dice. Small labels are pooled, and one that fills the scan is left out."""
    scores: dict[str, float] = {}
    shared = total = 0
    for label in plan.labels:
        ours, theirs = (mask[label.channel] == label.value for mask in (found, expected))
        sizes = int(ours.sum()), int(theirs.sum())
        if max(sizes) < _MIN_VOXELS:
            shared, total = shared + int((ours & theirs).sum()), total + sum(sizes)
        elif min(sizes) <= ours.size - _MIN_VOXELS:
            scores[label.name] = min(dice(ours, theirs), scores.get(label.name, 1))
    return scores | ({_SMALL: 2 * shared / total} if total >= 4 * _MIN_VOXELS else {})


def _read_mask(file: Path, plan: Plan, scan: Scan, ours: Labels) -> Labels:
    """Read the makers' labels onto the scan's grid, by their affine, with no background channel.

    A voxel of the scan that lies midway between their voxels has several right labels. If the label
    in our mask, `ours`, is among those, the voxel gets it.
    """
    image: Any = nibabel.load(file)
    values = np.asarray(image.dataobj, np.float32)
    saved = _labels(np.moveaxis(values.reshape(*(*values.shape, 1)[:3], -1), -1, 0), plan)
    assert scan.affine is not None
    same = saved.shape[1:] == scan.shape and same_grid(image.affine, scan.affine, scan.shape)
    if same or plan.mask_shape:
        return saved
    grid = MetaTensor(torch.zeros(1, *scan.shape), affine=torch.tensor(scan.affine))
    theirs = MetaTensor(saved, affine=torch.tensor(image.affine))
    moved = ResampleToMatch(mode="nearest", padding_mode="zeros")(theirs, grid)
    labels = np.asarray(moved).astype(np.int32)
    if labels.shape == ours.shape:
        _settle_ties(labels, ours, saved, np.linalg.solve(image.affine, scan.affine))
    return labels


def _labels(values: NDArray[Any], plan: Plan) -> Labels:
    labels: Labels = np.rint(values).astype(np.int32)
    if len(labels) == plan.mask_channels + 1:
        return labels[1:]
    return labels.argmax(0)[None] if len(labels) > 1 == plan.mask_channels else labels


def _settle_ties(labels: Labels, ours: Labels, saved: Labels, to_saved: Affine) -> None:
    differing = np.argwhere(labels != ours)
    channel, our_labels = differing[:, 0], ours[tuple(differing.T)]
    places = nibabel.affines.apply_affine(to_saved, differing[:, 1:])
    for shift in itertools.product((-_TIE, _TIE), repeat=3):
        near = np.rint(places + shift).astype(int)
        within = near.clip(0, np.subtract(saved.shape[1:], 1))
        right = our_labels == saved[(channel, *within.T)] * (near == within).all(1)
        labels[tuple(differing[right].T)] = our_labels[right]
