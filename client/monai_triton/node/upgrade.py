"""Take over a spool of format 1, which sent results that are now held back or refused."""

from monai_triton.core.findings import REFUSED
from monai_triton.node.ledger import Ledger


def redo_unsafe_results(ledger: Ledger) -> None:
    """Segment again each unsent result of format 1 that may be wrong. Call it before any is sent."""
    for id in ledger.unsent():
        entry = ledger.entry(id)
        if "format_version" in entry.model_fields_set:  # the states of format 1 have no number
            continue
        if {*REFUSED, "empty_mask"}.intersection(entry.warnings) or ledger.shortfall(id):
            ledger.redo(id)
