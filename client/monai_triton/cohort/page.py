"""index.html: every scan at a glance, the flagged ones first, in one file that needs no other."""

import base64
from collections.abc import Mapping
from html import escape

from monai_triton.cohort.folder import Folder
from monai_triton.cohort.records import Record, has_result, warnings_of
from monai_triton.core.summary import summary

_GROUPS = ("failed", "flagged", "clear")
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Segmentation review</title>
<style>
body { margin: 0 auto; max-width: 1200px; padding: 24px; background: #14171c;
       color: #e6e9ee; font: 15px/1.45 system-ui, sans-serif; }
h1 { margin: 0; font-size: 24px; }
h2 { margin: 0 0 4px; font-size: 17px; }
p, ul { margin: 4px 0; }
article { display: flex; flex-wrap: wrap; gap: 12px 20px; margin-top: 12px; padding: 12px 16px;
          background: #1e232b; border-left: 5px solid #4caf7d; border-radius: 4px; }
article div { flex: 1 1 320px; min-width: 0; overflow-wrap: anywhere; }
img { max-width: 100%; align-self: center; }
ul { padding-left: 18px; }
.failed { border-color: #ef6a6a; } .failed .problem { color: #ffa3a3; }
.flagged { border-color: #f0b64a; } .flagged .problem { color: #ffd68a; }
.quiet { color: #9aa4b2; font-size: 13px; }
</style>
<h1>Segmentation review</h1>
"""


def _group(record: Record) -> int:
    if record["error"]:
        return 0
    # That a run used the demo network is said once, at the top.
    return 1 if any(w["code"] != "demo_weights" for w in warnings_of(record)) else 2


def render_page(folder: Folder, records: Mapping[str, Record], *, identify: bool) -> bytes:
    order, models = [], set()
    for stem, record in records.items():
        order.append((_group(record), stem))
        if report := record["report"]:
            demo = [w["message"] for w in report["warnings"] if w["code"] == "demo_weights"]
            models.add(
                f"{report['model']} v{report['model_version']} ({'; '.join([report['weights']['source'], *demo])})"
            )
    counts = ", ".join(f"{sum(g == i for g, _ in order)} {name}" for i, name in enumerate(_GROUPS))
    credits = [f"Model-labelled by {model}." for model in sorted(models)]
    notice = " ".join(["For research, not for diagnosis.", *credits])
    parts = [
        _HEAD,
        f"<p>{len(order)} scan{'s' * (len(order) != 1)}: {counts}.</p>\n",
        f'<p class="quiet">{escape(notice)}</p>\n',
        *(_article(folder, stem, records[stem], identify=identify) for _, stem in sorted(order)),
    ]
    return b"".join(part.encode(errors="backslashreplace") for part in parts)


def _article(folder: Folder, stem: str, record: Record, *, identify: bool) -> str:
    report, thumbnail = record["report"], folder.thumbnail(stem)
    problems = [record["error"]] if record["error"] else []
    problems += [w["message"] for w in warnings_of(record) if w["code"] != "demo_weights"]
    patient = " ".join(record.get("patient", {}).values()) if identify else ""
    details = (record["source"], record["series_description"], record["series_uid"], patient)
    lines = [f"<h2>{escape(stem)}</h2>"]
    if report:
        lines.append(f"<p>{escape(summary(report))}</p>")
    if problems:
        lines.append(
            f'<ul class="problem">{"".join(f"<li>{escape(p)}</li>" for p in problems)}</ul>'
        )
    lines += [f'<p class="quiet">{escape(detail)}</p>' for detail in details if detail]
    picture = ""
    if has_result(record) and thumbnail.exists():
        data = base64.b64encode(thumbnail.read_bytes()).decode()
        picture = f'<img alt="Three planes through the mask" src="data:image/jpeg;base64,{data}">'
    return f'<article class="{_GROUPS[_group(record)]}"><div>{"".join(lines)}</div>{picture}</article>\n'
