"""index.html: every scan at a glance, the worst first, in one file that needs no other."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.ranking import KINDS, RankedCase
from monai_triton.cohort.record.records import Record
from monai_triton.core.summary import summary

if TYPE_CHECKING:
    import jinja2


def render_page(
    folder: Folder,
    cases: Mapping[str, RankedCase],
    notices: Sequence[str],
    scores_html: str,
    *,
    identify: bool,
) -> bytes:
    """Return the page, with the cases in the order given."""

    def jpeg_base64(record: Record) -> str:
        file = folder.thumbnail(record.name)
        # A thumbnail gives the volume too, so it is withheld with the measures.
        shown = record.has_result and not record.is_withheld and file.exists()
        return base64.b64encode(file.read_bytes() if shown else b"").decode()

    counts = Counter(case.kinds[0] for case in cases.values())
    pieces = template(__name__, "page.html").generate(
        cases=cases.values(),
        counts={kind: counts[kind] for kind in KINDS if counts[kind]},
        verdicts=Counter(str(case.review) for case in cases.values() if case.review.verdict),
        models=_models(case.record for case in cases.values()),
        notices=notices,
        scores_html=scores_html,
        identify=identify,
        summary=summary,
        jpeg_base64=jpeg_base64,
    )
    page = io.BytesIO()  # piece by piece, since a large cohort's thumbnails take much memory
    page.writelines(piece.encode(errors="backslashreplace") for piece in pieces)
    return page.getvalue()


def _models(records: Iterable[Record]) -> list[str]:
    """Name each model. The page warns of the demo network here, and not at each scan."""
    models = set()
    for record in records:
        if report := record.report:
            demo = [w["message"] for w in record.warnings if w["code"] == "demo_weights"]
            weights = "; ".join([report["weights"]["source"], *demo])
            models.add(f"{report['model']} v{report['model_version']} ({weights})")
    return sorted(models)


@cache
def template(module: str, name: str) -> "jinja2.Template":
    """Return the HTML template that lies beside a module. It escapes what is filled in."""
    import jinja2  # here, so that `-o FILE` does not wait for it

    loader = jinja2.PackageLoader(module.rpartition(".")[0], "")
    return jinja2.Environment(loader=loader, autoescape=True).get_template(name)
