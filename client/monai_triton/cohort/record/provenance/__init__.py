"""provenance.json: each way in which the folder's masks were made, for a paper's methods."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from monai_triton.cohort.record.provenance.methods import citations, methods_text
from monai_triton.cohort.record.records import Record
from monai_triton.core.report import Mode, has_warning
from monai_triton.formats.outputs.ours import PROVENANCE

FORMAT_VERSION = 1
_OF_CASES = ("cases", "ran_exact")


@dataclass(frozen=True)
class Provenance:
    """The ways, the most used first, each with its `cases`."""

    ways: list[dict[str, Any]]
    edited: list[str]
    without_mask: list[str]
    withdrawn: list[str]

    @classmethod
    def of(cls, records: Mapping[str, Record]) -> "Provenance":
        """From the records alone."""
        cases, edited, without, withdrawn = defaultdict(list), [], [], []
        for _, record in sorted(records.items()):
            name, report = record.case_name, record.report
            if record.is_withdrawn:
                withdrawn.append(name)
            elif report and record.has_result and not record.is_withheld:
                cases[json.dumps(_way(record))].append((name, report["mode"]))
                edited += [name] * has_warning(report, "edited")
            else:
                without.append(name)
        ways = [_with_cases(json.loads(way), own) for way, own in cases.items()]
        return cls(sorted(ways, key=lambda way: -len(way["cases"])), edited, without, withdrawn)

    @property
    def mixed(self) -> str | None:
        """What to tell the user, if there is more than one way."""
        if len(self.ways) < 2:
            return None
        first, *others = self.ways
        stated = dict.fromkeys(key for way in self.ways for key in way if key not in _OF_CASES)
        keys = [key for key in stated if any(way.get(key) != first.get(key) for way in others)]
        models = {"model", "model_version", "weights"}.intersection(keys)
        return (
            f"the results were made in {len(self.ways)} ways, which differ in {', '.join(keys)}; "
            f"{PROVENANCE} lists the cases of each"
            + ", and --switch-model with --model brings all to one model"
            * bool(models)
        )

    def render(self) -> bytes:
        """The file. It has no time, so a run that changes nothing leaves it as it is."""
        content = {
            "format_version": FORMAT_VERSION,
            "methods": methods_text(self.ways, len(self.edited), len(self.without_mask)),
            "citations": citations(self.ways),
            "mixed": self.mixed,
            "ways": self.ways,
            "edited": self.edited,
            "without_mask": self.without_mask,
            "withdrawn": self.withdrawn,
        }
        return json.dumps(content, indent=1).encode()


def _way(record: Record) -> dict[str, object]:
    report, settings = record.report, record.made_from.settings
    assert report
    return {
        "model": report["model"],
        "model_version": report["model_version"],
        "weights": report["weights"],
        **({"proved": False} if report.get("proved") is False else {}),
        "method": record.known_method,
        "mode": settings.mode,  # as it was asked for
        "keep_largest": settings.keep_largest,
        "labels": settings.labels,
        **({"accepted": accepted} if (accepted := report.get("accepted")) else {}),
        "device": str(report.get("device")).partition(":")[0],  # which of the GPUs is no matter
        "precision": report.get("precision"),
        "versions": {**report.get("versions", {}), **record.versions},
    }


def _with_cases(way: dict[str, Any], modes: list[tuple[str, Mode]]) -> dict[str, Any]:
    """`modes` has each case, and the mode in which it ran."""
    exact = [name for name, mode in modes if mode != way["mode"]]
    return way | ({"ran_exact": exact} if exact else {}) | {"cases": [name for name, _ in modes]}
