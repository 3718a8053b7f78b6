"""How bad each case is: the one rule by which index.html and the review order and colour them."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from monai_triton.cohort.record.grouping import by_model
from monai_triton.cohort.record.records import NOT_RUN, Record
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.cohort.record.verdicts import ReviewStatus
from monai_triton.core.report import ReportWarning
from monai_triton.core.summary import briefly, some

# A case may be of several kinds, and gets the colour of the first.
KINDS = (
    "not run",
    "failed",
    "rejected",
    "disputed",
    "poor",
    "outlying",
    "flagged",
    "usual",
    "clear",
)
_PLACES = {"failed": 0, "usual": 2, "clear": 2, "not run": 3}  # the other kinds share 1

_POOR_DICE = 0.7
_USUAL_SHARE, _FEWEST_USUAL = 0.75, 3  # a flag that so many cases have singles out none
_FEWEST = 6  # cases, below which none is called outlying
_OUTLYING = 3.5  # modified z-score (Iglewicz and Hoaglin)
_MAD_TO_SD = 1.4826
# So that a cohort of near copies has no outliers: 2% of a volume, or 0.02 of Dice.
_LEAST_SPREAD = 0.02
# A rejection, a dispute or a flag has no measure, so it ranks like the loss of this much Dice.
_LEAST_LOSS = {"rejected": 1 - _POOR_DICE, "disputed": 1 - _POOR_DICE, "flagged": 0.1}


@dataclass(frozen=True)
class RankedCase:
    """A case, with what sets it apart from the others of its cohort."""

    record: Record
    model: str  # its name, in a folder that has several
    review: ReviewStatus
    dice: float | None  # of its worst label, if its score still holds
    score: str  # its Dice, as text
    kinds: list[str]  # in the order of `KINDS`
    problems: list[str]
    usual: list[str]  # its flags that nearly every case has


def ranked(
    records: Mapping[str, Record],
    reviews: Mapping[str, ReviewStatus],
    scores: StoredScores,
    outdated: Container[str],
) -> dict[str, RankedCase]:
    """Return the cases by stem: the failed ones, and then the others from the worst to the best.

    `outdated` has the stems whose scores no longer hold.
    """
    groups = by_model(records).items()
    cases = (c for model, own in groups for c in _judged(own, model, reviews, scores, outdated))
    return {case.record.name: case for _, case in sorted(cases, key=lambda pair: pair[0])}


def _judged(
    records: Mapping[str, Record],
    model: str,
    reviews: Mapping[str, ReviewStatus],
    scores: StoredScores,
    outdated: Container[str],
) -> Iterator[tuple[tuple[Any, ...], RankedCase]]:
    """Compare one model's cases with each other, and yield each with the key that orders it."""
    dice = {stem: None if stem in outdated else d for stem, d in scores.lowest_dice.items()}
    sound = {stem: record for stem, record in records.items() if not record.error}
    flags = {
        s: _flags(record, reviews.get(s), dice.get(s, 0) is None) for s, record in records.items()
    }
    counts = Counter(code for stem in sound for code in {flag["code"] for flag in flags[stem]})
    usual = {c for c, n in counts.items() if n >= max(_USUAL_SHARE * len(sound), _FEWEST_USUAL)}
    holding = {stem: value for stem in sound if (value := dice.get(stem)) is not None}
    low = {stem for stem, z in _far(holding, list(holding.values())).items() if z < 0}
    odd_volumes, odd_shares = _odd_volumes(sound)

    for stem, record in records.items():
        review, lowest = reviews.get(stem, ReviewStatus()), dice.get(stem)
        codes = {flag["code"] for flag in flags[stem]}
        score = "score outdated" * (stem in dice) if lowest is None else f"Dice {lowest:.3f}"
        if lowest is not None and stem in scores.worst_rater:
            score += f" against {scores.worst_rater[stem]}"
        if "edited" in codes and lowest is not None and not scores.corrected:
            score += " before the edit"
        reasons: dict[str, list[str]] = defaultdict(list)  # by kind
        if error := record.error:
            reasons["not run" if record.error_code == NOT_RUN else "failed"] = [error]
        if str(review) in ("rejected", "disputed"):
            reasons[review.verdict] = []
        if holding.get(stem, 1) < _POOR_DICE:
            reasons["poor"] = [] if stem in low else ["its Dice is low"]
        if stem in low:
            reasons["outlying"].append("its Dice is unusually low")
        if stem in odd_volumes:
            reasons["outlying"].append(some(odd_volumes[stem], 3))
        if rare := [flag["message"] for flag in flags[stem] if flag["code"] not in usual]:
            reasons["flagged"] = rare
        common = [flag["message"] for flag in flags[stem] if flag["code"] in usual]
        kinds = list(reasons) or ["usual" if common else "clear"]
        problems = [reason for of_kind in reasons.values() for reason in of_kind]
        case = RankedCase(record, model, review, lowest, score, kinds, problems, common)
        odd = (
            1.0
            if {"empty_mask", "organ_not_found"} & (codes - usual)
            else odd_shares.get(stem, 0.0)
        )
        loss = 1 - holding[stem] if stem in holding else odd
        loss = max(loss, *(_LEAST_LOSS.get(kind, 0) for kind in kinds))
        name = re.sub(r"\d+", lambda n: n[0].zfill(20), record.case_name.casefold())
        yield (_PLACES.get(kinds[0], 1), -loss, -odd, lowest or 0, name, stem), case


def _flags(
    record: Record, review: ReviewStatus | None, score_outdated: bool
) -> list[ReportWarning]:
    flags = briefly(record.flags)
    if review and review.stale:
        flags.append({"code": "stale", "message": f"it was {review.verdict} with another mask"})
    if score_outdated:
        flags.append({"code": "score", "message": "its score is outdated; run evaluate again"})
    return flags


def _odd_volumes(records: Mapping[str, Record]) -> tuple[dict[str, list[str]], dict[str, float]]:
    """Find the cases that have a label whose volume stands out on a log scale.

    Return by stem a reason for each such label, the furthest off first; and by stem the least Dice
    that the mask would lose against a mask of the median volumes.
    """
    volumes: dict[str, dict[str, float]] = defaultdict(dict)
    for stem, record in records.items():
        if record.report and not record.is_withheld:
            for entry in record.report["labels"]:
                if entry["volume_ml"] is not None or not record.lacks_organ:
                    volumes[entry["name"]][stem] = entry["volume_ml"] or entry["voxels"]
    odd, typical = defaultdict(list), 0.0
    for label, by_stem in volumes.items():
        values = np.array(list(by_stem.values()), float)
        typical += (median := float(np.median(values)))
        for stem, z in _far(by_stem, np.log(values.clip(1e-3)).tolist()).items():
            reason = f"{label} is unusually {'large' if z > 0 else 'small'}"
            odd[stem].append((abs(by_stem[stem] - median), reason))
    reasons, shares = {}, {}
    for stem, found in odd.items():
        reasons[stem] = [reason for _, reason in sorted(found, reverse=True)]
        whole = typical + sum(by_stem.get(stem, 0) for by_stem in volumes.values())
        shares[stem] = sum(amiss for amiss, _ in found) / whole
    return reasons, shares


def _far(stems: Mapping[str, object], values: list[float]) -> dict[str, float]:
    """Return the modified z-score of each stem whose value is outlying."""
    if len(values) < _FEWEST:
        return {}
    apart = np.array(values) - np.median(values)
    scores = apart / max(_MAD_TO_SD * np.median(np.abs(apart)), _LEAST_SPREAD)
    return {stem: z for stem, z in zip(stems, scores.tolist(), strict=True) if abs(z) > _OUTLYING}
