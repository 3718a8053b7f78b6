"""The ways in which masks were made, and a paragraph on them for a paper's methods."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.storage import AS_SENT, StoredModel
from monai_triton.core.report import LargestParts, Method, WeightsEntry

_TITLES = {"monai": "MONAI", "torch": "PyTorch", "triton": "Triton", "client": "the client"}
_PAPERS = {
    "nnU-Net": "Isensee F, Jaeger PF, Kohl SAA, Petersen J, Maier-Hein KH. nnU-Net: a "
    "self-configuring method for deep learning-based biomedical image segmentation. Nat Methods. "
    "2021;18(2):203-211. doi:10.1038/s41592-020-01008-z",
    "MONAI": "Cardoso MJ, Li W, Brown R, et al. MONAI: An open-source framework for deep learning "
    "in healthcare. arXiv:2211.02701, 2022.",
}


class Way(StoredModel):
    """A model, its settings and the software that ran it, with the cases that were made so."""

    model: str
    model_version: int
    weights: Annotated[WeightsEntry, AS_SENT]
    proved: bool = True
    method: Annotated[Method | None, AS_SENT]
    mode: str  # as it was asked for
    keep_largest: bool
    labels: list[str] | None
    accepted: tuple[str, ...] = ()
    device: str
    precision: str | None
    versions: dict[str, str | None]
    ran_exact: tuple[str, ...] = ()  # the cases that ran in exact mode, though it was not asked for
    cases: tuple[str, ...] = ()

    @classmethod
    def of(cls, record: Record) -> "Way":
        """Return the way of one result, with no cases yet."""
        report, settings = record.report, record.made_from.settings
        assert report
        return cls(
            model=report["model"],
            model_version=report["model_version"],
            weights=report["weights"],
            proved=report.get("proved") is not False,
            method=record.known_method,
            mode=settings.mode,
            keep_largest=settings.keep_largest,
            labels=settings.labels,
            accepted=tuple(report.get("accepted", ())),
            device=str(report.get("device")).partition(":")[0],  # which GPU it was is no matter
            precision=report.get("precision"),
            versions={**report.get("versions", {}), **record.versions},
        )


def methods_text(ways: Sequence[Way], edited: int, without_mask: int) -> str:
    """Return the paragraph, which ends with the numbered `citations`."""
    cited = citations(ways)
    sentences = [sentence for way in ways for sentence in _sentences(way, cited)]
    if without_mask:
        sentences.append(f"No mask was made of {_counted(without_mask, 'other case')}.")
    sentences += [f"{_counted(edited, 'mask')} {_was(edited)} edited afterwards."] * bool(edited)
    sentences += ["References:"] * bool(cited)
    return " ".join([*sentences, *(f"[{n}] {text}" for n, text in enumerate(cited, 1))])


def citations(ways: Sequence[Way]) -> list[str]:
    """Return the citations that the makers of the models ask for."""
    methods = [way.method for way in ways if way.method]
    asked = ((*method.get("citations", ()), _PAPERS[method["inference"]]) for method in methods)
    return list(dict.fromkeys(text for texts in asked for text in texts))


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
    yield (
        f"The network ran on {way.device} in {way.precision} "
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
