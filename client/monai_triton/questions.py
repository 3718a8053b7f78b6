"""What models are asked of one scan. Models that can share a request get the scan only once."""

import copy
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import cast

import numpy as np

from monai_triton.core import contract, errors
from monai_triton.core.card import DESCRIBING
from monai_triton.core.findings import enforce_findings, refuse
from monai_triton.core.measures import drop_units
from monai_triton.core.report import JointReport, SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.result import Segmentation
from monai_triton.rpc.exchange import Exchange, ModelCall, Volumes
from monai_triton.rpc.options import SegmentOptions
from monai_triton.rpc.protocols.messages import from_answer

Answer = Segmentation | errors.MonaiTritonError


class Question:
    """What one model is asked of a scan. Raises at once for whatever the model would refuse."""

    def __init__(self, call: ModelCall, scan: Scan, options: SegmentOptions) -> None:
        self.call, self.options, model = call, options, call.model
        model.require_task("segmentation")
        needs_card = options.needs_card or model.minds_order_of(scan)
        self._card = call.version_card() if needs_card else None
        self._chosen = options.check(model, self._card)
        self.scan = model.fitted(scan)
        model.check(self.scan)
        self._found = [*self.scan.warnings, *model.warnings(self.scan, self._card)]
        refuse(self._found, options.accept)
        self.outputs = options.outputs(model, len(self._chosen))

    @property
    def kind(self) -> Hashable:
        """What must be equal for models to share a request, which runs in the first one's process."""
        model = self.call.model
        types = tuple((name, model.types[name]) for name in (contract.IMAGE, *self.outputs))
        no_matter = (*DESCRIBING, contract.START_ON_REQUEST)
        settings = frozenset(p for p in model.parameters.items() if p[0] not in no_matter)
        return tuple(self.scan.voxels.shape), types, settings, model.gpus

    def ask(self, transport: str) -> Segmentation:
        """Send the scan to this model alone."""
        exchange = Exchange(self.call, self.scan, self.outputs, self.options.parameters)
        return self.result(*exchange.run(transport))

    def result(self, volumes: Volumes, report: SegmentationReport) -> Segmentation:
        """Return the result that the model's answer stands for."""
        options, scan = self.options, self.scan
        # A server that does not state its versions ignores these options without a word.
        if options.needs_card and "versions" not in report:
            raise errors.OutdatedServerError.of(
                "probabilities" if options.probabilities else "only some labels"
            )
        report["warnings"][:0] = self._found
        if scan.picture:
            drop_units(report)
        enforce_findings(report, options.accept)
        volumes = {name: scan.as_given(volume) for name, volume in volumes.items()}
        if options.labels is not None:
            offered = self._card["labels"] if self._card else []
            left_out = [label for label in offered if label not in self._chosen]
            report["subset"] = {"mask_channels": len(volumes[contract.MASK]), "left_out": left_out}
        if (shares := volumes.pop(contract.PROBABILITIES, None)) is not None:
            # A region is sized by the card, and a new version may have been loaded since.
            shares = shares[: len(report["labels"])].astype(np.float32)
        volumes = {name: v[0] if len(v) == 1 else v for name, v in volumes.items()}
        return Segmentation(
            volumes[contract.MASK], report, volumes.get(contract.CONTOUR), scan, shares
        )


def ask_all(questions: Sequence[Question], transport: str) -> dict[str, Answer]:
    """Return each model's answer by its name. Raises only if a server is away, or too slow."""
    groups: dict[Hashable, list[Question]] = defaultdict(list)
    for question in questions:
        groups[question.kind].append(question)
    answers: dict[str, Answer] = {}
    for group in groups.values():
        answers |= _ask_together(group, transport) if len(group) > 1 else ()
        for question in (q for q in group if q.call.model.name not in answers):
            try:
                answers[question.call.model.name] = question.ask(transport)
            except errors.MonaiTritonError as error:
                answers[question.call.model.name] = _unless_the_servers(error)
    return answers


def kept(error: errors.MonaiTritonError) -> errors.MonaiTritonError:
    """Return an error to keep as an answer. It has no traceback, whose frames would hold the scan."""
    return copy.copy(error)


def _unless_the_servers(error: errors.MonaiTritonError) -> errors.MonaiTritonError:
    """Raise an error that concerns all the models, and return any other."""
    of_all = errors.ServerUnavailableError | errors.DeadlineError | errors.UnknownModelError
    if isinstance(error, of_all):
        raise error
    return kept(error)


def _ask_together(group: Sequence[Question], transport: str) -> Iterator[tuple[str, Answer]]:
    """Yield the answers that one request brings. A model without one is to be asked alone."""
    first = group[0]
    asked = [
        {"model": q.call.model.name, "version": q.call.version, **q.options.parameters}
        for q in group
    ]
    outputs = {name: sum(q.outputs[name] for q in group) for name in first.outputs}
    as_given = not all(q.call.model.card.any_axis_order for q in group)
    exchange = Exchange(first.call, first.scan, outputs, {"models": json.dumps(asked)}, as_given)
    try:
        stacked, sent = exchange.run(transport)
    except errors.MonaiTritonError as error:  # such as a reply that is too large for one message
        _unless_the_servers(error)
        return
    travelled = {key: text for key, text in sent.items() if key.startswith("transport")}
    for question, answer in zip(group, cast(JointReport, sent).get("answers", ()), strict=False):
        name, url = question.call.model.name, question.call.replica.connection.url
        if "error" in answer:
            if (refusal := from_answer(url, answer["error"])).code != contract.ASK_ALONE:
                yield name, refusal
            continue
        volumes = {output: stacked[output][slice(*at)] for output, at in answer["channels"].items()}
        try:
            yield (
                name,
                question.result(volumes, cast(SegmentationReport, answer["report"] | travelled)),
            )
        except errors.ScanError as error:
            yield name, kept(error)
