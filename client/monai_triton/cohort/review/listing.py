"""A case's entry in the review's list, and which cases need a look first."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from monai_triton.cohort.overview import flagged
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.records import (
    Record,
    as_shown,
    case_name,
    flags_of,
    has_result,
    is_withheld,
)
from monai_triton.cohort.record.verdicts import Judgement
from monai_triton.core.summary import briefly, some

_FEWEST = 6  # cases, below which none is called outlying
_OUTLYING = 3.5  # modified z-score (Iglewicz and Hoaglin)
_MAD_TO_SD = 1.4826
# So that a cohort of near copies has no outliers: 2% of a volume, or 0.02 of Dice.
_LEAST_SPREAD = 0.02


def outliers(records: Mapping[str, Record], dice: Mapping[str, float]) -> dict[str, str]:
    """By stem, why a case stands out: a label's volume, on a log scale, or a low Dice."""
    volumes: dict[str, dict[str, float]] = defaultdict(dict)
    for stem, record in records.items():
        for entry in record["report"]["labels"] if record["report"] else ():
            volumes[entry["name"]][stem] = entry["volume_ml"] or entry["voxels"]
    reasons = defaultdict(list)
    for label, own in volumes.items():
        logs = {stem: float(np.log(max(volume, 1e-3))) for stem, volume in own.items()}
        for stem, z in _far(logs).items():
            reasons[stem].append(f"{label} is unusually {'large' if z > 0 else 'small'}")
    for stem in (stem for stem, z in _far(dice).items() if z < 0):
        reasons[stem].insert(0, "its Dice is unusually low")
    return {stem: some(own, 3) for stem, own in reasons.items()}


def _far(values: Mapping[str, float]) -> dict[str, float]:
    if len(values) < _FEWEST:
        return {}
    apart = np.array(list(values.values())) - np.median(list(values.values()))
    scores = apart / max(_MAD_TO_SD * np.median(np.abs(apart)), _LEAST_SPREAD)
    return {stem: z for stem, z in zip(values, scores.tolist(), strict=True) if abs(z) > _OUTLYING}


def entry(
    stem: str,
    masks: MaskFiles,
    judgement: Judgement,
    outlying: str | None,
    dice: float | None,
    *,
    identify: bool,
) -> dict[str, Any]:
    """As the page's script takes it."""
    record = as_shown(flagged(masks), identify=identify)
    error, flags, report = record["error"], briefly(flags_of(record)), record["report"]
    measured = has_result(record) and not is_withheld(record)
    volumes = [e["volume_ml"] for e in report["labels"]] if report and measured else []
    return {
        "id": stem,
        "name": case_name(stem, record),
        "group": "failed" if error else "flagged" if flags else "outlying" if outlying else "clear",
        "problems": [text for text in (error, *(f["message"] for f in flags), outlying) if text],
        "edited": any(flag["code"] == "edited" for flag in flags),
        "volume": round(sum(v or 0 for v in volumes), 1)
        if volumes and None not in volumes
        else None,
        "dice": dice,
        "columns": list(record["case"]["columns"].items()) if "case" in record else [],
        "state": masks.state,
        **asdict(judgement),
    }
