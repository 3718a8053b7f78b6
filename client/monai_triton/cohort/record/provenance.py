"""provenance.json: each way in which the folder's masks were made, for a paper's methods."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from monai_triton.cohort.record.records import (
    FORMAT_VERSION,
    Record,
    case_name,
    has_result,
    is_refused,
)
from monai_triton.core.report import has_warning
from monai_triton.formats.outputs.ours import PROVENANCE

_TITLES = {"monai": "MONAI", "torch": "PyTorch", "triton": "Triton", "client": "the client"}


@dataclass(frozen=True)
class Provenance:
    """The ways, the most used first, each with its `cases`."""

    ways: list[dict[str, Any]]
    edited: list[str]
    without_mask: list[str]

    @classmethod
    def of(cls, records: Mapping[str, Record]) -> "Provenance":
        """From the records alone."""
        cases, edited, without = defaultdict(list), [], []
        for stem, record in sorted(records.items()):
            name, report = case_name(stem, record), record["report"]
            if report and has_result(record) and not is_refused(record):
                cases[json.dumps(_way(record))].append(name)
                edited += [name] * has_warning(report, "edited")
            else:
                without.append(name)
        ways = [json.loads(way) | {"cases": names} for way, names in cases.items()]
        return cls(sorted(ways, key=lambda way: -len(way["cases"])), edited, without)

    @property
    def mixed(self) -> str | None:
        """What to tell the user, if there is more than one way."""
        if len(self.ways) < 2:
            return None
        first, *others = self.ways
        stated = dict.fromkeys(key for way in self.ways for key in way if key != "cases")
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
            "methods": " ".join([*map(_sentence, self.ways), *self._edits()]),
            "mixed": self.mixed,
            "ways": self.ways,
            "edited": self.edited,
            "without_mask": self.without_mask,
        }
        return json.dumps(content, indent=1).encode()

    def _edits(self) -> list[str]:
        return [f"{len(self.edited)} mask(s) were edited afterwards."] * bool(self.edited)


def _way(record: Record) -> dict[str, object]:
    report, settings = record["report"], record["made_from"]["settings"]
    assert report
    return {
        "model": report["model"],
        "model_version": report["model_version"],
        "weights": report["weights"],
        **({"proved": False} if report.get("proved") is False else {}),
        "mode": settings["mode"],  # as it was asked for; each row has the one that ran
        "keep_largest": settings["keep_largest"],
        "labels": settings.get("labels"),
        **({"accepted": accepted} if (accepted := report.get("accepted")) else {}),
        "device": str(report.get("device")).partition(":")[0],  # which of the GPUs is no matter
        "precision": report.get("precision"),
        "versions": {**report.get("versions", {}), **record.get("versions", {})},
    }


def _sentence(way: dict[str, Any]) -> str:
    weights = f"weights {way['weights']['source']}, SHA-256 {way['weights']['sha256'] or 'unknown'}"
    parts = "each label's largest part" if way["keep_largest"] else "all parts"
    labels = f" of {', '.join(way['labels'])}" if way["labels"] else ""
    versions = [f"{_TITLES.get(name, name)} {own}" for name, own in way["versions"].items() if own]
    accepted = (
        f" For these, {', '.join(way['accepted'])} was accepted." if "accepted" in way else ""
    )
    unproved = " The model was not proved against its makers' own code." * ("proved" in way)
    return (
        f"{len(way['cases'])} case(s) were segmented by the model {way['model']}, version "
        f"{way['model_version']} ({weights}), in {way['mode']} mode, keeping {parts}{labels}, on "
        f"{way['device']} in {way['precision']} ({', '.join(versions) or 'versions not recorded'})."
        f"{accepted}{unproved}"
    )
