"""provenance.json: each way in which the folder's masks were made, for a paper's methods."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from monai_triton.cohort.record.grouping import has_several_models
from monai_triton.cohort.record.records import Record
from monai_triton.core.report import LargestParts, Method, StageEntry, VicinityEntry, has_warning
from monai_triton.formats.outputs.ours import PROVENANCE

FORMAT_VERSION = 1
# The file leaves out these facts of a way, since they go without saying.
_UNSAID: list[tuple[str, object]] = [
    ("proved", True),
    ("accepted", []),
    ("ran_exact", []),
    ("form", ""),
]
_TITLES = {"monai": "MONAI", "torch": "PyTorch", "triton": "Triton", "client": "the client"}
_PAPERS = {
    "nnU-Net": "Isensee F, Jaeger PF, Kohl SAA, Petersen J, Maier-Hein KH. nnU-Net: a "
    "self-configuring method for deep learning-based biomedical image segmentation. Nat Methods. "
    "2021;18(2):203-211. doi:10.1038/s41592-020-01008-z",
    "MONAI": "Cardoso MJ, Li W, Brown R, et al. MONAI: An open-source framework for deep learning "
    "in healthcare. arXiv:2211.02701, 2022.",
}


class Way:
    """A model, its settings and the software that ran it. The attributes are keys of the file."""

    def __init__(self, record: Record) -> None:
        report, settings = record.report, record.made_from.settings
        assert report
        self.model = report["model"]
        self.model_version = report["model_version"]
        self.weights = report["weights"]
        self.proved = report.get("proved") is not False
        self.method = record.known_method
        self.mode = settings.mode  # as it was asked for
        self.keep_largest = settings.keep_largest
        self.labels = settings.labels
        self.accepted = list(report.get("accepted", ()))
        self.device = str(report.get("device")).partition(":")[0]  # which GPU it was is no matter
        self.precision = report.get("precision")
        self.form = ""  # all that its cases ran in: forms differ only by rounding, so are one way
        self.versions = {**report.get("versions", {}), **record.versions}
        self.ran_exact: list[str] = []  # the cases that ran in exact mode without being asked to
        self.cases: list[str] = []


class Provenance:
    """The ways in which the records' masks were made, the most used first. No file is read."""

    def __init__(
        self, records: Mapping[str, Record], merged: Sequence[str] = (), measured: str = ""
    ) -> None:
        """`merged` has the models whose masks are merged, and `measured` says how `measure` ran."""
        self._measured = measured
        ways: dict[str, Way] = {}
        self._several, self._merged = has_several_models(records.values()), merged
        self.cases: dict[str, list[str]] = {"edited": [], "without_mask": [], "withdrawn": []}
        for _, record in sorted(records.items()):
            mask = record.case_name + f" ({record.model.name})" * self._several
            if record.is_withdrawn:
                self.cases["withdrawn"].append(record.case_name)
            elif record.report and record.has_result and not record.is_withheld:
                way = ways.setdefault(repr(vars(new := Way(record))), new)
                way.cases.append(record.case_name)
                forms = f"{way.form},{record.report.get('form') or ''}".split(",")
                way.form = ",".join(sorted(set(forms) - {""}))
                way.ran_exact += [record.case_name] * (record.report["mode"] != way.mode)
                self.cases["edited"] += [mask] * has_warning(record.report, "edited")
            else:
                self.cases["without_mask"].append(mask)
        self.cases["withdrawn"] = list(dict.fromkeys(self.cases["withdrawn"]))
        self.ways = sorted(ways.values(), key=lambda way: -len(way.cases))

    @property
    def mixed(self) -> str | None:
        """A notice for the user, if masks that would be taken as alike were made in several ways."""
        alike = defaultdict(list)
        for way in self.ways:
            alike[way.model * self._several].append(way)
        notices = (_difference(ways, model) for model, ways in alike.items() if len(ways) > 1)
        return "; ".join(notices) or None

    def render(self) -> bytes:
        """Return the file. It has no time, so a run that changes nothing leaves it as it is."""
        methods = [way.method for way in self.ways if way.method]
        cited = list(dict.fromkeys(text for method in methods for text in _citations(method)))
        content = {
            "format_version": FORMAT_VERSION,
            "methods": " ".join(self._paragraph(cited)),
            "citations": cited,
            "mixed": self.mixed,
            **({"merged": list(self._merged)} if self._merged else {}),
            "ways": [dict(f for f in vars(way).items() if f not in _UNSAID) for way in self.ways],
        }
        return json.dumps(content | self.cases, indent=1).encode()

    def _paragraph(self, cited: list[str]) -> Iterator[str]:
        """Yield the sentences for a paper's methods, and then the numbered citations."""
        for way in self.ways:
            yield from _sentences(way, cited)
        if count := len(self.cases["without_mask"]):
            if self._several:
                yield f"{_counted(count, 'other mask')} could not be made."
            else:
                yield f"No mask was made of {_counted(count, 'other case')}."
        if count := len(self.cases["edited"]):
            yield f"{_counted(count, 'mask')} {_was(count)} edited afterwards."
        if self._merged:
            yield (
                f"The masks of {_listed(self._merged)} were merged in that order; where they "
                "overlap, the later model's label was kept."
            )
        if self._measured:
            yield self._measured
        if cited:
            yield "References: " + " ".join(f"[{n}] {text}" for n, text in enumerate(cited, 1))


def _citations(method: Method) -> Iterator[str]:
    yield from (*method.get("citations", ()), _PAPERS[method["inference"]])
    for stage in method.get("stages", ()):
        yield from _citations(stage["method"])


def _difference(ways: list[Way], model: str) -> str:
    """Say how the ways differ. `model` is the one that they are all of, in a folder of several."""
    first, *others = ways
    facts = (key for key in vars(first) if key not in ("cases", "ran_exact", "form"))
    keys = [k for k in facts if any(getattr(way, k) != getattr(first, k) for way in others)]
    models = {"model", "model_version", "weights"}.intersection(keys)
    cure = ", and --switch-model with --model brings all to one model" if models else ""
    return (
        f"the results{f' of {model}' * bool(model)} were made in {len(ways)} ways, which differ in "
        f"{', '.join(keys)}; {PROVENANCE} lists the cases of each{cure}"
    )


def _sentences(way: Way, cited: list[str]) -> Iterator[str]:
    method, count, weights = way.method, len(way.cases), way.weights
    model = f"the model {way.model}, version {way.model_version}"
    facts = f"weights {weights['source']}, SHA-256 {weights['sha256'] or 'unknown'}"
    if method:
        model = f"{method['title']}, served as {model}" if "title" in method else model
        facts += f"; licence: {method['licence']}" if "licence" in method else ""
    marks = _marks(method.get("citations", ()), cited) if method else ""
    yield f"{_counted(count, 'case')} {_was(count)} segmented by {model} ({facts}){marks}."
    if method:
        yield from _inference(method, cited)
    yield _mode(way)
    if way.labels:
        yield f"The masks were limited to {_listed(way.labels)}."
    if not way.keep_largest:
        yield "All connected components were kept."
    elif method:
        yield from map(_filter, method["largest_parts"])
    else:  # the record does not say which labels the filter applies to
        yield "The model's filter for the largest connected components was applied."
    versions = [
        f"{_TITLES.get(name, name)} {number}" for name, number in way.versions.items() if number
    ]
    form = f", in its {way.form.replace(',', ' or ')} form" if way.form else ""
    yield (
        f"The network ran on {way.device} in {way.precision}{form} "
        f"({', '.join(versions) or 'versions not recorded'})."
    )
    if way.accepted:
        yield f"For these, {', '.join(way.accepted)} was accepted."
    if not way.proved:
        yield "The model was not proved against its makers' own code."


def _inference(method: Method, cited: list[str]) -> Iterator[str]:
    grid = f" resampled to {_by(method['spacing_mm'])} mm" if method["spacing_mm"] else ""
    how = f"on the whole image{grid}"
    if windows := method["windows"]:
        blending = {"gaussian": "Gaussian"}.get(method["blending"], "equal")
        how = (
            f"{f'on images{grid}, ' if grid else ''}in sliding windows of "
            f"{' or '.join(map(_by, windows))} voxels, with a step of {_by(method['step'])} of a "
            f"window and {blending} weights"
        )
    yield f"Inference followed {method['inference']}{_marks([_PAPERS[method['inference']]], cited)}, {how}."
    if method["networks"] > 1:
        yield f"{method['networks']} networks each gave some of the labels."
    joined = "joined by majority vote" if method["joined_by"] == "vote" else "averaged"
    folds = f"{method['folds']} folds were {joined}" if method["folds"] > 1 else "1 fold was used"
    flips = "without mirroring"
    if axes := method["flips"]:
        flips = f"with test-time mirroring along {axes} {'axes' if axes > 1 else 'axis'} ({2**axes} flips)"
    yield f"{folds}, {flips}."
    yield from method.get("cleanup", ())
    for stage in method.get("stages", ()):
        yield from _stage(stage, cited)


def _stage(stage: StageEntry, cited: list[str]) -> Iterator[str]:
    name = stage["name"]
    if crop := stage.get("crop"):
        yield f"The image was first cropped to the box around {_found(crop, name)}."
    if confine := stage.get("confine"):
        yield f"Labels were erased outside {_found(confine, name)}."
    if stage.get("channels"):
        yield f"The labels that {name} had found were further channels of the input."
    if stage.get("averaged"):
        yield f"The probabilities were averaged with those of {name}."
    own = " ".join(_inference(stage["method"], cited))
    yield f"For {name} (weights SHA-256 {stage['weights']['sha256']}): {own}"


def _found(vicinity: VicinityEntry, stage: str) -> str:
    margin = f", with a margin of {mm:g} mm" if (mm := vicinity["margin_mm"]) else ""
    return f"what {stage} had labelled as {_listed(vicinity['labels'])}{margin}"


def _mode(way: Way) -> str:
    meaning = {
        "focused": "only the windows near the labels were run",
        "fast": "one pass over the body took the place of the windows",
    }
    exact = len(way.ran_exact)
    if way.mode == "exact" or exact == len(way.cases):
        return "All ran in exact mode."
    but = f", except that {_counted(exact, 'case')} ran in exact mode" * bool(exact)
    return f"In {way.mode} mode, {meaning[way.mode]}{but}."


def _filter(step: LargestParts) -> str:
    count, labels = step["count"], step["labels"]
    kept = f"{count} largest connected components" if count > 1 else "largest connected component"
    if labels and len(labels) == 1:
        of = labels[0]
    elif step["together"]:
        of = f"{_listed(labels) if labels else 'all labels'} together"
    else:
        of = f"each of {_listed(labels)}" if labels else "each label"
    return f"Only the {kept} of {of} {_was(count)} kept."


def _marks(texts: Sequence[str], cited: list[str]) -> str:
    return f" [{', '.join(str(cited.index(text) + 1) for text in texts)}]" if texts else ""


def _by(sizes: Sequence[float]) -> str:
    return " x ".join(f"{size:.4g}" for size in sizes)


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _was(count: int) -> str:
    return "was" if count == 1 else "were"
