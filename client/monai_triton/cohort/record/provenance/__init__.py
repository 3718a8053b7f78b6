"""provenance.json: each way in which the folder's masks were made, for a paper's methods."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from monai_triton.cohort.record.provenance.methods import Way, citations, methods_text
from monai_triton.cohort.record.records import Record
from monai_triton.core.report import has_warning
from monai_triton.formats.outputs.ours import PROVENANCE

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Provenance:
    """The ways in which the masks were made, the most used first, and lists of cases by name."""

    ways: list[Way]
    edited: list[str]
    without_mask: list[str]
    withdrawn: list[str]

    @classmethod
    def of(cls, records: Mapping[str, Record]) -> "Provenance":
        """Return the provenance of these records. No file is read."""
        alike, edited, without, withdrawn = defaultdict(list), [], [], []
        for _, record in sorted(records.items()):
            if record.is_withdrawn:
                withdrawn.append(record.case_name)
            elif record.report and record.has_result and not record.is_withheld:
                alike[repr(Way.of(record).as_json())].append(record)
                edited += [record.case_name] * has_warning(record.report, "edited")
            else:
                without.append(record.case_name)
        ways = [_with_cases(group) for group in sorted(alike.values(), key=len, reverse=True)]
        return cls(ways, edited, without, withdrawn)

    @property
    def mixed(self) -> str | None:
        """A notice for the user, if there is more than one way."""
        if len(self.ways) < 2:
            return None
        first, *others = self.ways
        facts = (key for key in Way.model_fields if key not in ("cases", "ran_exact"))
        keys = [k for k in facts if any(getattr(way, k) != getattr(first, k) for way in others)]
        models = {"model", "model_version", "weights"}.intersection(keys)
        cure = ", and --switch-model with --model brings all to one model" if models else ""
        return (
            f"the results were made in {len(self.ways)} ways, which differ in {', '.join(keys)}; "
            f"{PROVENANCE} lists the cases of each{cure}"
        )

    def render(self) -> bytes:
        """Return the file. It has no time, so a run that changes nothing leaves it as it is."""
        content = {
            "format_version": FORMAT_VERSION,
            "methods": methods_text(self.ways, len(self.edited), len(self.without_mask)),
            "citations": citations(self.ways),
            "mixed": self.mixed,
            "ways": [way.model_dump(exclude_defaults=True) for way in self.ways],
            "edited": self.edited,
            "without_mask": self.without_mask,
            "withdrawn": self.withdrawn,
        }
        return json.dumps(content, indent=1).encode()


def _with_cases(records: list[Record]) -> Way:
    way = Way.of(records[0])
    exact = [r.case_name for r in records if r.report and r.report["mode"] != way.mode]
    return way.replace(ran_exact=exact, cases=[record.case_name for record in records])
