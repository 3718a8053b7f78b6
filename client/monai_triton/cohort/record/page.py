"""index.html: every scan at a glance, the flagged ones first, in one file that needs no other."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import (
    Record,
    as_shown,
    case_name,
    flags_of,
    has_result,
    is_withheld,
    warnings_of,
)
from monai_triton.core.summary import briefly, summary


@dataclass(frozen=True)
class _Article:
    """What page.html shows of one scan."""

    name: str
    summary: str | None
    problems: list[str]
    details: tuple[str, ...]
    jpeg_base64: str


@cache
def _renderer() -> Callable[..., Iterator[str]]:
    import jinja2  # here, so that `-o FILE` does not wait for it

    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return templates.get_template("page.html").generate


def render_page(
    folder: Folder,
    records: Mapping[str, Record],
    *,
    identify: bool,
    notices: Sequence[str] = (),
    scores_html: str = "",
    brief: bool = True,
) -> bytes:
    """With no notices, scores or `brief`, the bytes of 0.1.0, whose pages are recognised by them."""
    groups: dict[str, list[_Article]] = {"failed": [], "flagged": [], "clear": []}
    models = set()
    for stem in sorted(records):
        record = as_shown(records[stem], identify=identify)
        report, error, thumbnail = record["report"], record["error"], folder.thumbnail(stem)
        # That a run used the demo network is said once, at the top.
        demo = [w["message"] for w in warnings_of(record) if w["code"] == "demo_weights"]
        flags = [w["message"] for w in (briefly(flags_of(record)) if brief else flags_of(record))]
        if report:
            weights = "; ".join([report["weights"]["source"], *demo])
            models.add(f"{report['model']} v{report['model_version']} ({weights})")
        patient = " ".join(record.get("patient", {}).values()) if identify else ""
        measured = not is_withheld(record)  # its thumbnail gives the volume too
        jpeg = (
            thumbnail.read_bytes()
            if measured and has_result(record) and thumbnail.exists()
            else b""
        )
        article = _Article(
            case_name(stem, record),
            summary(report) if report and measured else None,
            [error, *flags] if error else flags,
            (record["source"], record["series_description"], record["series_uid"], patient),
            base64.b64encode(jpeg).decode(),
        )
        groups["failed" if error else "flagged" if flags else "clear"].append(article)
    page = io.BytesIO()  # piece by piece, since a large cohort's thumbnails take much memory
    for piece in _renderer()(
        groups=groups, models=sorted(models), notices=notices, scores_html=scores_html
    ):
        text = str(piece).replace("&#39;", "&#x27;").replace("&#34;", "&quot;")  # as in 0.1.0
        page.write(text.encode(errors="backslashreplace"))
    return page.getvalue()
