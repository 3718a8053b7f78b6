"""A folder's records as groups: by model, by case, and those that belong to the cohort."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from monai_triton.cohort.record.records import Record


def has_several_models(records: Iterable[Record]) -> bool:
    """Return whether these are of a folder that has a record for each case and model."""
    return any(record.tag for record in records)


def by_model(records: Mapping[str, Record]) -> dict[str, dict[str, Record]]:
    """Return the records by model and stem. With one record to a case, all are under ""."""
    several, groups = (
        has_several_models(records.values()),
        defaultdict[str, dict[str, Record]](dict),
    )
    for stem, record in records.items():
        groups[record.model.name * several][stem] = record
    return dict(sorted(groups.items()))


def by_case(records: Iterable[Record]) -> dict[str, list[Record]]:
    """Return each case's records by its stem. The first is the one that knows its scan best."""
    cases = defaultdict(list)
    for record in records:
        cases[record.case_stem].append(record)
    for own in cases.values():
        own.sort(key=lambda r: (not r.has_result, bool(r.outdated), not r.scan_sha256, r.tag))
    return dict(cases)


def in_cohort(records: Mapping[str, Record]) -> dict[str, Record]:
    """Return the records without those of withdrawn cases."""
    return {stem: record for stem, record in records.items() if not record.is_withdrawn}
