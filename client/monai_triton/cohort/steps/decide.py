"""Decide what a scan needs. Nothing here reads a file or asks a server."""

from dataclasses import dataclass
from enum import Enum, auto

from monai_triton.cohort.record.records import MadeFrom, Record
from monai_triton.cohort.settings import CohortSettings


class Need(Enum):
    """What a run does with one scan."""

    KEEP_FAILURE = auto()  # it failed before, and would fail in the same way
    KEEP = auto()  # its result is up to date
    REWRITE = auto()  # read its masks, measure any edit, and write the files that are missing
    SEGMENT = auto()
    FAIL = auto()  # its result is of another model, and the user has not asked to switch


@dataclass(frozen=True)
class Facts:
    """What the run found on disk, of a scan that has a record."""

    touched: bool  # the scan's files have other sizes, times or inodes than on record
    reusable: bool = False  # it has a result, of this very scan and model
    whole: bool = False  # each file of that result is as a run last saw it
    complete: bool = False  # the result has every file that is asked for


def decide(record: Record, wanted: MadeFrom, settings: CohortSettings, facts: Facts) -> Need:
    """Return the least that brings a scan from its record to what is wanted."""
    if not record.has_result:
        same_call = not facts.touched and record.made_from == wanted
        hopeless = same_call and not record.transient and not settings.retry_failed
        return Need.KEEP_FAILURE if hopeless else Need.SEGMENT
    if record.model != wanted.model and not settings.switch_model:
        return Need.FAIL
    if not facts.reusable:
        return Need.SEGMENT
    if not facts.whole:  # only the masks can tell whether they were edited
        return Need.REWRITE
    if not mask_stays(record, wanted, settings, record.is_edited):
        return Need.SEGMENT
    same_labels = record.made_from.settings.labels == wanted.settings.labels
    return Need.KEEP if facts.complete and same_labels else Need.REWRITE


def mask_stays(record: Record, wanted: MadeFrom, settings: CohortSettings, edited: bool) -> bool:
    """Return whether a mask stays: always if it is edited, and else if the settings are the same."""
    return not settings.overwrite if edited else record.made_from.settings == wanted.settings


def why_set_aside(record: Record, wanted: MadeFrom, facts: Facts, all_written: bool) -> str | None:
    """Return why a result must be set aside whole as its scan is segmented again, if it must."""
    if not record.has_result:
        return None
    if record.model != wanted.model:
        return f"they are of another model: {record.model}"
    if not facts.reusable:
        return "their scan has changed"
    if record.is_edited or not all_written:
        return "they could not all be made again as they were"
    return None
