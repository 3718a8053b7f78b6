"""The options of `monai-triton receive`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_triton.finding.selection import Rules, parse_rules


def ae_title(text: str) -> str:
    """Return an AE title without its padding. Raise ValueError if DICOM does not allow it."""
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title := text.strip()):
        raise ValueError(f"an AE title has 1 to 16 ASCII characters and no backslash; got {text!r}")
    return title


@dataclass(frozen=True)
class Peer:
    """Another DICOM node."""

    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Peer":
        """Read AET@HOST:PORT, with an IPv6 host in brackets."""
        found = re.fullmatch(r"(.+)@(?:\[(.+)\]|([^\s:/]+)):(\d{1,5})", text.strip())
        if not found or not 0 < int(found[4]) < 2**16:
            raise ValueError(f"--send-to takes AET@HOST:PORT, such as PACS@pacs:104; got {text!r}")
        return cls(ae_title(found[1]), found[2] or found[3], int(found[4]))

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


@dataclass(frozen=True)
class NodeModel:
    """One of the node's models, with the series and the labels that it is for."""

    name: str
    rules: Rules
    labels: tuple[str, ...]  # as they were typed; if empty, all


def parse_models(
    names: Sequence[str], series: Sequence[str], labels: Sequence[str], *, merge: bool
) -> dict[str, tuple[NodeModel, ...]]:
    """Return the models of each result, by its name. Raise ValueError for a mistake.

    A value of `--series` or `--labels` that starts with `MODEL:` is for that model alone.
    """
    if len(set(names)) < len(names) or not all(names):
        raise ValueError("--model must name each model once")
    if merge and len(names) < 2:
        raise ValueError("--merge needs several models; repeat --model")

    def owner(text: str) -> str | None:
        return next((name for name in names if text.startswith(f"{name}:")), None)

    def own(name: str, texts: Sequence[str]) -> tuple[str, ...]:
        return tuple(t.removeprefix(f"{name}:") for t in texts if owner(t) in (name, None))

    listed = ", ".join(names)
    for text in series:
        if not owner(text) and re.match(r"[^=]*:", text):
            raise ValueError(f"--series {text} is for none of the node's models: {listed}")
    for text in labels:
        if (not owner(text) and len(names) > 1) or text == f"{owner(text)}:":
            raise ValueError(f"--labels takes MODEL:NAME,... for one of {listed}; got {text!r}")
    models = [NodeModel(name, parse_rules(own(name, series)), own(name, labels)) for name in names]
    if any(model.rules.turn for model in models):
        raise ValueError("the node sees no other visits, so it cannot take date=first or latest")
    return {"+".join(names): tuple(models)} if merge else {m.name: (m,) for m in models}


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    """Where the node listens, what it segments, and where the results go."""

    host: str
    port: int
    title: str
    callers: tuple[str, ...]  # the AE titles that may send; if empty, any may
    spool: Path
    send_to: Peer
    quiet_s: float
    keep_s: float
    min_free_bytes: float
    max_image_bytes: int
    workers: int
    results: dict[str, tuple[NodeModel, ...]]  # as `parse_models` gives them
    accept: tuple[str, ...]
    mode: str
    keep_largest: bool | None
    formats: tuple[str, ...]  # that the user named
    with_seg: bool

    @property
    def compares(self) -> bool:
        """Whether some model's choice of a series depends on the others of its study."""
        return any(model.rules.compares for models in self.results.values() for model in models)
