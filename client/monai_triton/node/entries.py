"""What the spool records of a series, and of each model's result for it."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, model_validator

FORMAT_VERSION = 3
# From the state that needs least attention to the one that needs most.
STATES = ("delivered", "passed_over", "sending", "waiting", "held", "failed")
UNNAMED = ""  # the model of a series that formats 1 and 2 recorded, which did not say which


class ResultEntry(BaseModel, frozen=True):
    """The state of one model's result for a series, or of the merged result."""

    # It waits again when the series changes, and its files are then kept back.
    outcome: Literal["waiting", "segmented", "failed", "passed_over"] = "waiting"
    cause: str = ""  # why it waits, has failed, was passed over or is not delivered
    code: str = ""  # of that cause, if it has failed
    run: int = 0  # how many different results there have been
    result: str = ""  # a digest of the last result
    warnings: tuple[str, ...] = ()  # the codes of that result's warnings
    unsent: tuple[str, ...] = ()  # the result's files that the PACS does not have yet
    resend: bool = False  # whether that same result is to go out again

    @property
    def state(self) -> str:
        """The state that `monai-triton spool` shows."""
        if self.outcome != "segmented":
            return self.outcome
        return "sending" if self.unsent else "delivered"


class SpoolEntry(BaseModel, frozen=True):
    """The state of one series, from its first image to its delivery."""

    format_version: int = FORMAT_VERSION
    series_uid: str = ""
    sender: str = ""  # an AE title
    outcome: Literal["waiting", "held", "settled"] = "waiting"  # settled: no model waits
    cause: str = ""  # why it is held, or why all its models wait
    code: str = ""  # of that cause, if it is held
    changed_at: float = 0.0  # since the epoch
    unfinished: bool = False  # whether it would be cut off if the node ended now
    cut: bool = False  # whether it was cut off, and its rest has yet to come
    awaited: tuple[int, ...] = ()  # the numbers of the images before which senders were cut off
    accepted: tuple[str, ...] = ()  # the codes that the user lets pass, for the images it has now
    least_images: int = 0  # how many images it had when it expired
    crashes: int = 0  # how often the node ended while it read or wrote this series
    results: dict[str, ResultEntry] = {}  # by model, or by the names that are merged

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        """Formats 1 and 2 have the fields of their one result among those of the series."""
        if not isinstance(stored, dict) or "run" not in stored:
            return stored
        result = {key: stored[key] for key in ResultEntry.model_fields if key in stored}
        entry = {**stored, "results": {UNNAMED: result}}
        if "format_version" in stored:
            entry["format_version"] = FORMAT_VERSION
        if stored.get("outcome", "waiting") not in ("waiting", "held"):
            return entry | {"outcome": "settled", "cause": "", "code": ""}
        result.update(outcome="waiting", cause="", code="")
        return entry

    @property
    def shown(self) -> dict[str, ResultEntry]:
        """The results, but for those of models that the node had dropped by the time that it settled."""
        settled = self.outcome == "settled"
        return {n: r for n, r in self.results.items() if not (settled and r.outcome == "waiting")}

    @property
    def state(self) -> str:
        """The state that `monai-triton spool` shows. It is `passed_over` only if all results are."""
        if self.outcome != "settled":
            return self.outcome
        states = {result.state for result in self.shown.values()} - {"passed_over"}
        return max(states, key=STATES.index, default="passed_over")

    @property
    def summary(self) -> ResultEntry:
        """The highest run, all warnings, and the cause and code behind the series' state."""
        results = self.shown.values()
        behind = [own for own in results if own.state == self.state and own.cause]
        return ResultEntry(
            cause=self.cause or "; ".join(dict.fromkeys(own.cause for own in behind)),
            code=self.code or next((own.code for own in behind), ""),
            run=max((own.run for own in results), default=0),
            warnings=tuple(dict.fromkeys(code for own in results for code in own.warnings)),
        )

    @property
    def failed(self) -> list[str]:
        """The names of the results that have failed."""
        return [name for name, result in self.results.items() if result.outcome == "failed"]

    def changed(self, names: Iterable[str], **changes: Any) -> dict[str, ResultEntry]:
        """Return the results, with these changes in those of these names."""
        return self.results | {n: self.results[n].model_copy(update=changes) for n in names}

    def voided(self, names: Iterable[str], **changes: Any) -> dict[str, ResultEntry]:
        """Return the results, of which those of these names are to be made again."""
        return self.changed(names, outcome="waiting", cause="", code="", **changes)

    def retried(self, names: Iterable[str] = ()) -> "SpoolEntry":
        """Return the entry with some results to be made and sent again.

        By default they are those that have failed, or all if none has.
        """
        results = self.voided(names or self.failed or self.results, resend=True)
        anew = {"outcome": "waiting", "cause": "", "code": "", "results": results}
        return self.model_copy(update=anew)

    def kept(self, images: int) -> "SpoolEntry | None":
        """Return what tells a late or repeated series from a new one, once its files are gone."""
        results = {
            name: ResultEntry(run=own.run, result=own.result)
            for name, own in self.results.items()
            if own.run
        }
        return SpoolEntry(results=results, least_images=images) if results else None
