"""The table and the page, kept in step with the records and the masks."""

import time
from collections import defaultdict
from collections.abc import Iterator

from monai_triton.cohort.earlier import Earlier
from monai_triton.cohort.folder import Folder
from monai_triton.cohort.naming import Plan
from monai_triton.cohort.page import render_page
from monai_triton.cohort.records import FORMAT_VERSION, Record, has_result
from monai_triton.cohort.table import render_table, write_table
from monai_triton.cohort.work import Outcome
from monai_triton.core.contract import Limits
from monai_triton.core.report import warning
from monai_triton.core.summary import some
from monai_triton.formats.outputs.ours import PAGE, REPORTS, TABLE

_REST_FACTOR = 20  # so that rewriting the table of a large cohort takes a twentieth of the time


class Overview:
    def __init__(self, folder: Folder, *, identify: bool) -> None:
        self._folder, self._identify = folder, identify
        self._listed = dict(folder.records)
        self._checked: set[str] = set()
        self._rest_until, self._behind = 0.0, False
        folder.recognise(TABLE, (render_table(self._listed, identify=i) for i in (False, True)))
        folder.recognise(
            PAGE, (render_page(folder, self._listed, identify=i) for i in (False, True))
        )

    def rename(self, plan: Plan) -> None:
        """Where scans have taken each other's names, results and rows follow their own scans."""
        folder = self._folder
        for stem in plan.displaced:
            folder.forget(stem, "their scans are gone, and others have taken their names")
        if plan.renamed:
            folder.rename(
                {
                    stem: folder.records[stem]
                    | {"name": job.stem, "identity": job.found.identity, "source": job.found.source}
                    for stem, job in plan.renamed.items()
                }
            )
            folder.notices[
                "some scans have taken each other's names, and their results with them"
            ] = None
            stems = dict.fromkeys(plan.displaced, "") | {
                s: str(j.stem) for s, j in plan.renamed.items()
            }
            write_table(folder, folder.records, identify=self._identify, renamed=stems)
            folder.history = list(folder.records.items())

    def follow(self, outcome: Outcome) -> None:
        """A row that has become wrong is mended at once, in case the run is killed."""
        stem, record = outcome.record.get("name"), outcome.record
        if stem is None or not has_result(record):
            return
        self._checked.add(stem)
        self._behind |= stem in self._listed and self._listed[stem]["report"] != record["report"]
        if self._behind and (started := time.monotonic()) >= self._rest_until:
            with self._folder.changing:
                write_table(self._folder, self._folder.records, identify=self._identify)
            self._behind = False
            self._rest_until = started + _REST_FACTOR * (time.monotonic() - started)

    def finish(self) -> None:
        folder = self._folder
        folder.close_to_results()
        records = {stem: self._as_on_disk(stem, record) for stem, record in folder.records.items()}
        records |= {stem: _damaged(stem) for stem in folder.damaged}
        write_table(folder, records, identify=self._identify)
        page = render_page(folder, records, identify=self._identify)
        folder.publish(PAGE, page, identified=self._identify)

    def _as_on_disk(self, stem: str, record: Record) -> Record:
        """A mask that has changed, and whose scan this run did not reach, cannot be measured."""
        if stem in self._checked or not has_result(record):
            return record
        now = Earlier(self._folder.path, stem, record, Limits())
        changed = now.changed if "digests" in record else []
        if not changed and now.masks:
            return record
        state = f"{' and '.join(changed)} changed" if changed else "its mask is gone"
        message = f"{state} after these measures were taken; run its scan again"
        edited = [warning("edited", f"{name} was edited, and is kept") for name in changed]
        report = record["report"] | {"warnings": [*record["report"]["warnings"], *edited]}
        return record | {"report": report, "outdated": message}

    def notices(self) -> Iterator[str]:
        yield from self._folder.notices
        names, place = self._folder.set_aside()
        if names:
            yield f"set aside in {place}, not replaced: {some(names, 20)}"
        sources = defaultdict(list)
        for record in filter(has_result, self._folder.records.values()):
            series = record["series_uid"] and record["series_uid"] + record.get("distinction", "")
            sources[
                "series UID" if series else "content", series or record.get("scan_sha256")
            ].append(record["source"])
        for (what, key), same in sources.items():
            if key and len(same) > 1:
                yield f"{len(same)} scans have the same {what}, and a row each: {', '.join(sorted(same)[:4])}"


def _damaged(stem: str) -> Record:
    blank = dict.fromkeys(("source", "study_uid", "series_uid", "series_description"), "")
    error = f"{REPORTS}/{stem}.json is damaged; its masks are kept. Run its scan again"
    return blank | {"format_version": FORMAT_VERSION, "outputs": [], "report": None, "error": error}
