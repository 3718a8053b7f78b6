"""index.html: every scan at a glance, the worst first, in one file that needs no other."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.ranking import KINDS, Dice, ranked
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.verdicts import judgements
from monai_triton.core.summary import briefly, summary

if TYPE_CHECKING:
    import jinja2


@dataclass(frozen=True)
class _Article:
    """What a page shows of one scan, apart from how it stands."""

    name: str
    summary: str | None
    details: tuple[str, ...]
    jpeg_base64: str

    @classmethod
    def of(cls, folder: Folder, stem: str, record: Record, identify: bool) -> "_Article":
        report, thumbnail = record.report, folder.thumbnail(stem)
        patient = " ".join(record.patient.values()) if identify else ""
        measured = not record.is_withheld  # its thumbnail gives the volume too
        shown = measured and record.has_result and thumbnail.exists()
        return cls(
            record.case_name,
            summary(report) if report and measured else None,
            (record.source, record.series_description, record.series_uid, patient),
            base64.b64encode(thumbnail.read_bytes() if shown else b"").decode(),
        )


def render_page(
    folder: Folder,
    records: Mapping[str, Record],
    dice: Dice,
    *,
    identify: bool,
    notices: Sequence[str] = (),
    scores_html: str = "",
) -> bytes:
    """With the verdicts that the folder has now."""
    records = {stem: record.shown(identify=identify) for stem, record in records.items()}
    cases = ranked(records, judgements(folder), dice)
    counts = Counter(case.kinds[0] for case in cases.values())
    return _render(
        "page.html",
        cards=((_Article.of(folder, s, records[s], identify), own) for s, own in cases.items()),
        counts={kind: counts[kind] for kind in KINDS if counts[kind]},
        verdicts=Counter(str(c.judgement) for c in cases.values() if c.judgement.verdict),
        models=_models(records.values()),
        notices=notices,
        scores_html=scores_html,
    )


def render_first_page(folder: Folder, *, identify: bool, brief: bool) -> bytes:
    """The bytes of 0.1.0, or with `brief` of 0.2.0, by which their pages are known as ours."""
    records = {s: own.shown(identify=identify) for s, own in sorted(folder.records.items())}
    groups: dict[str, list[tuple[_Article, list[str]]]] = {"failed": [], "flagged": [], "clear": []}
    for stem, record in records.items():
        flags = [w["message"] for w in (briefly(record.flags) if brief else record.flags)]
        error, article = record.error, _Article.of(folder, stem, record, identify)
        group = "failed" if error else "flagged" if flags else "clear"
        groups[group].append((article, [error, *flags] if error else flags))
    return _render("first_page.html", groups=groups, models=_models(records.values()))


def _models(records: Iterable[Record]) -> list[str]:
    """That a run used the demo network is said here, and not of each scan."""
    models = set()
    for record in records:
        if report := record.report:
            demo = [w["message"] for w in record.warnings if w["code"] == "demo_weights"]
            weights = "; ".join([report["weights"]["source"], *demo])
            models.add(f"{report['model']} v{report['model_version']} ({weights})")
    return sorted(models)


def _render(template: str, **values: object) -> bytes:
    page = io.BytesIO()  # piece by piece, since a large cohort's thumbnails take much memory
    for piece in _templates().get_template(template).generate(values):
        text = str(piece).replace("&#39;", "&#x27;").replace("&#34;", "&quot;")  # as in 0.1.0
        page.write(text.encode(errors="backslashreplace"))
    return page.getvalue()


@cache
def _templates() -> "jinja2.Environment":
    import jinja2  # here, so that `-o FILE` does not wait for it

    return jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
