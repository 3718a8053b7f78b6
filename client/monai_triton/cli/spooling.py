"""`monai-triton spool`, which works whether or not the node runs."""

import datetime
import json
from collections import Counter
from pathlib import Path

from monai_triton.cli.console import note, say
from monai_triton.core.errors import MonaiTritonError
from monai_triton.node.spool import Spool, SpoolEntry

# In the order of the list, which ends with the series that need attention.
_STATES = ("delivered", "passed_over", "sending", "waiting", "held", "failed")


def run(
    folder: Path, names: list[str], *, retry: bool, accept: tuple[str, ...], as_json: bool
) -> None:
    """Ask for any retries, and print a line for each series and the count of each state."""
    spool = Spool(folder)
    entries = _named(spool.entries(), names)
    if retry:
        again = [id for id, entry in entries.items() if names or entry.state == "failed"]
        for id in again:
            spool.ask_retry(id, accept)
        note(f"{len(again)} series will be run again, at once or when the node next starts")
    for id in {id for id, _ in spool.retries()} & entries.keys():
        entries[id] = entries[id].model_copy(update={"outcome": "waiting", "cause": "", "code": ""})
    for id in sorted(
        entries, key=lambda id: (_STATES.index(entries[id].state), entries[id].changed_at)
    ):
        _show(id, entries[id], spool.count(id), as_json=as_json)
    counts = Counter(entry.state for entry in entries.values())
    note(", ".join(f"{counts[state]} {state.replace('_', ' ')}" for state in reversed(_STATES)))


def _named(entries: dict[str, SpoolEntry], names: list[str]) -> dict[str, SpoolEntry]:
    if unknown := set(names) - entries.keys() - {entry.series_uid for entry in entries.values()}:
        raise MonaiTritonError(f"the spool has no series {', '.join(sorted(unknown))}")
    return {id: e for id, e in entries.items() if not names or id in names or e.series_uid in names}


def _show(id: str, entry: SpoolEntry, images: int, *, as_json: bool) -> None:
    when = datetime.datetime.fromtimestamp(entry.changed_at).astimezone()
    if as_json:
        line = {"id": id, "state": entry.state, "changed": when.isoformat(timespec="seconds")}
        stored = entry.model_dump(
            include={"series_uid", "sender", "code", "cause", "run", "warnings"}
        )
        print(json.dumps(line | {"images": images} | stored))
        return
    remarks = [
        f"run {entry.run}" * (entry.run > 1),
        f"{entry.code}: " * bool(entry.code) + entry.cause,
    ]
    remarks += [f"warnings: {', '.join(entry.warnings)}"] * bool(entry.warnings)
    say(
        f"{entry.state.replace('_', ' '):<11}  {id}  {when:%Y-%m-%d %H:%M}  {images:>4} images  "
        f"{entry.sender:<16}  {entry.series_uid}  {'; '.join(filter(None, remarks))}".rstrip()
    )
