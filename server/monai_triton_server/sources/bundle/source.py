"""A bundle as a `Source`."""

import functools
import itertools
import re
import textwrap
from pathlib import Path

from typing_extensions import override

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import Say
from monai_triton_server.plan.stored import About, SpecError, validating
from monai_triton_server.sources.base import Description, Source, SourceOptions, TrainedModel, texts
from monai_triton_server.sources.bundle import weights
from monai_triton_server.sources.bundle.config import Bundle
from monai_triton_server.sources.bundle.describe import ParsedBundle, describe
from monai_triton_server.sources.bundle.reference import BundleReference
from monai_triton_server.sources.bundle.workflow import Workflow
from monai_triton_server.sources.outputs import returning

# Statements that log or tidy up, and so leave a saved mask as it is.
_TIDYING = re.compile(
    r"\$\s*(print|logging\.\w+|gc\.collect|torch\.cuda\.\w+|(torch\.)?dist(ributed)?\.\w+)\(.*"
    r"|.*\.(close|flush|finalize)\(\)\s*",
    re.DOTALL,
)


class BundleSource(Source):
    """A MONAI bundle. Whatever has to be unpacked goes to `scratch`."""

    is_bundle = True  # False where the configuration was generated from a YAML file

    def __init__(self, bundle: Bundle, scratch: Path) -> None:
        self.bundle, self.name, self.recipe = bundle, bundle.name, bundle.recipe
        self.workflow, self._scratch = Workflow(bundle), scratch

    @functools.cached_property
    def parsed(self) -> ParsedBundle:
        """What the bundle's configuration says."""
        return ParsedBundle(self.workflow)

    @override
    def select(self, selection: SourceOptions, say: Say) -> None:
        given = (selection.configuration, selection.folds, selection.step, selection.same_network)
        if any(given) or not selection.mirror:
            raise MonaiTritonError(
                "--configuration, --folds, --no-mirror, --step and --same-network are for "
                f"nnU-Net's models, and {self.name} is none"
            )

    @override
    def describe(
        self, network_name: str, keep_largest: bool, axis_order: str | None, say: Say
    ) -> Description:
        if self.is_bundle:
            say(
                f"Reading {self.name}. Its expressions and scripts run now, and never in the server."
            )
        with validating(f"{self.name} cannot be served"):
            spec = describe(self.parsed, network_name, keep_largest, axis_order, say)
        for statement in self.workflow.statements()[1]:
            if self.parsed.segmenting and not _TIDYING.fullmatch(str(statement)):
                raise SpecError(
                    "what follows the evaluator's run may change the mask, and cannot be served: "
                    f"{statement}. If it changes nothing, take it out of the configuration."
                )
        return spec, self.parsed.shape

    @override
    def load(self, given: Path | None = None, key: str | None = None) -> TrainedModel:
        loaded = weights.load(self.workflow, self.parsed.shape, self._scratch, given, key)
        if len(loaded.networks) != len(self.parsed.pred_keys):
            raise MonaiTritonError(
                f"{self.name} has {len(loaded.networks)} networks, and its ensemble step joins "
                f"{len(self.parsed.pred_keys)}"
            )
        notes = list(dict.fromkeys([*self.bundle.notes, *loaded.notes]))
        reference = BundleReference(self.parsed, loaded, self.is_bundle, notes)
        return TrainedModel(
            [returning(network, self.recipe.output) for network in loaded.networks],
            list(loaded.files),
            reference,
            loaded.keys,
            changes=notes,
            about=self._about(own_weights=not given),
        )

    def _about(self, *, own_weights: bool) -> About:
        """Return the credits. The title and the licence hold only for the bundle's own weights."""
        metadata = self.bundle.metadata
        citations = tuple(texts(metadata.get("references")))
        if not (own_weights and self.is_bundle):
            return About(citations=citations)
        name, stated = texts(metadata.get("name")), map(metadata.get, ("license", "licence"))
        version = "".join(f", version {text}" for text in texts(metadata.get("version")))
        licence, file = "; ".join(texts(*stated)), self.bundle.folder / "LICENSE"
        if not licence and file.is_file():  # its heading names the licence
            lines = file.read_text("utf-8-sig", "replace").strip().splitlines()
            heading = textwrap.shorten(" ".join(itertools.takewhile(str.strip, lines)), 100)
            licence = heading and f"{heading} (see the bundle's LICENSE)"
        title = f'the MONAI bundle "{name[0]}"{version}' if name else None
        return About(title=title, citations=citations, licence=licence or None)
