"""The public client: it reads a scan, sends it to a replica, and gives back the result."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from monai_triton.core import contract
from monai_triton.core.card import VersionCard
from monai_triton.core.errors import ScanError, ServerError, ServerUnavailableError
from monai_triton.core.findings import enforce_findings, parse_accept, refuse
from monai_triton.core.measures import drop_units
from monai_triton.core.model_info import ModelInfo
from monai_triton.core.report import MODES, ProbeReport
from monai_triton.core.scan import Scan
from monai_triton.finding.reading import read_bytes, read_scan
from monai_triton.result import Classification, Segmentation
from monai_triton.rpc.connection import (
    Deadline,
    Endpoint,
    MissingOutputError,
    ProgressTimeout,
    UnknownModelError,
    UnreachableError,
)
from monai_triton.rpc.exchange import TRANSPORTS, Exchange, ModelCall
from monai_triton.rpc.monitor import CallbackError, OnProgress, Progress
from monai_triton.rpc.options import OutdatedServerError, SegmentOptions, label_texts
from monai_triton.rpc.processes import PerProcess
from monai_triton.rpc.replicas import DifferentWeightsError, Replica, Replicas

T = TypeVar("T")
ResultT = TypeVar("ResultT", Segmentation, Classification)

DEFAULT_URL = "grpc://localhost:8001"
DEFAULT_MODEL = "spleen_seg"
DEFAULT_TIMEOUT = ProgressTimeout(600)
_ANY_DEPTH = contract.Limits(
    min_depth=1
)  # for a scan in memory, which the model's limits meet later
_SHM_PERMISSIONS = {"owner": 0o600, "group": 0o660, "all": 0o666}


class Client:
    """Calls a model on one Triton server, or on several replicas.

    Threads may share it, and so may processes: forked or pickled, it connects anew in each.

    Args:
        url: `grpc://HOST:PORT` or `http://HOST:PORT`, `grpcs://` or `https://` for TLS, or a
            list of them.
        model: The model that calls go to unless they name another.
        transport: `auto`, `shm`, `cuda-shm` or `wire`. `auto` uses shared memory if the server can
            see it, and otherwise sends bytes; the report says which, and why.
        timeout: The deadline of each call in seconds, retries included. If none is given, a call
            lasts as long as the server makes progress, and ends after 600 s without any.
        token: A bearer token, for a server behind a gateway.
        ca_file: The certificate to trust for TLS, in place of the usual ones.
        shm_access: Who may open the regions that hold scans: `owner`, `group` or `all`.
    """

    def __init__(
        self,
        url: str | Sequence[str] = DEFAULT_URL,
        *,
        model: str = DEFAULT_MODEL,
        transport: str = "auto",
        timeout: float = DEFAULT_TIMEOUT,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        shm_access: str = "owner",
    ) -> None:
        _check_choice("transport", transport, TRANSPORTS)
        _check_choice("shm_access", shm_access, tuple(_SHM_PERMISSIONS))
        urls = [url] if isinstance(url, str) else list(dict.fromkeys(url))
        if not urls or not 0 < timeout < 1e7:
            raise ValueError("a client needs a URL, and a positive, finite timeout")
        endpoints = [
            Endpoint.parse(u, token, os.fspath(ca_file) if ca_file else None) for u in urls
        ]
        self._model, self._transport, self._timeout = model, transport, timeout
        self._per_process = PerProcess(endpoints, _SHM_PERMISSIONS[shm_access])

    @property
    def _replicas(self) -> Replicas:
        return self._per_process.get()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the shared memory and the connections."""
        self._per_process.close()

    def segment(
        self,
        scan: Any,
        *,
        affine: ArrayLike | None = None,
        mode: str = "exact",
        keep_largest: bool | None = None,
        contour: bool = False,
        labels: str | int | Iterable[str | int] | None = None,
        probabilities: bool = False,
        series: str | Sequence[str] = (),
        accept: str | Iterable[str] = (),
        model: str | None = None,
        version: int | None = None,
        progress: Callable[[Progress], object] | None = None,
    ) -> Segmentation:
        """Segment one scan.

        Args:
            scan: A path (a file, a DICOM folder or a zip); an image of nibabel, SimpleITK or ITK;
                a MetaTensor; or a NumPy, torch or CuPy array in NIfTI index order. For a model
                with several channels, a list of those, or an array with the channels first.
                Files that end in nnU-Net's `_0000`, `_0001`... go by those numbers. Some
                models also take a 2-D image, such as a PNG; its mask is 2-D too.
            affine: For an array: from voxel index to RAS+ millimetres.
            mode: `exact`, `focused` (only the windows around the wanted labels) or `fast`.
            keep_largest: Whether to keep only each label's largest part. None: as the model has it.
            contour: Whether to fetch the mask's outline too.
            labels: The labels to return, by name or by value. The others become 0. None: all.
            probabilities: Whether to fetch each of those labels' probabilities too.
            series: Which series of a DICOM study to take: a UID, or rules.
            accept: Codes of refusals to pass over, such as `not_hounsfield`. The report lists them.
            model: Another model than the client's.
            version: One version of the model. None: the newest.
            progress: Called in this thread with a `Progress`, twice a second and at the end. If it
                raises, the server stops its work on the scan, as it does after Ctrl-C.
        """
        _check_choice("mode", mode, MODES)
        options = SegmentOptions(
            mode, keep_largest, contour, label_texts(labels), probabilities, parse_accept(accept)
        )
        loaded = scan if isinstance(scan, Scan) else None
        if loaded is None:
            info = self._describe(model, version) if _reads_files(scan) else None
            limits, channels = (info.limits, info.channels) if info else (_ANY_DEPTH, [])
            loaded = read_scan(scan, affine=affine, series=series, limits=limits, channels=channels)
        try:
            result = self._ask(
                lambda call: self._segment(call, loaded, options), model, version, progress
            )
        except CallbackError as carried:
            raise carried.error from carried.error.__cause__
        except ScanError as error:
            named = ScanError(f"{loaded.name}: {error}", error.code)
            raise named if loaded.files else error from None
        if progress:
            progress(Progress(1.0, 0.0))
        return result

    def classify(
        self,
        file: str | os.PathLike[str] | bytes,
        *,
        model: str | None = None,
        version: int | None = None,
    ) -> Classification:
        """Classify one image file (JPEG, PNG or NIfTI), given as a path or as its bytes."""

        def attempt(call: ModelCall) -> Classification:
            call.model.require_task("classification")
            content = read_bytes(file, call.model.limits)
            try:
                return Classification(call.classify(content))
            except ScanError as error:
                name = "the image" if isinstance(file, bytes) else Path(file)
                raise ScanError(f"{name}: {error}", error.code) from None

        return self._ask(attempt, model, version)

    def models(self) -> list[dict[str, Any]]:
        """The loaded models: `name`, `versions`, `task`, `modality`, `channels` and `card`."""
        deadline = Deadline(self._timeout)

        def attempt(replica: Replica) -> list[dict[str, Any]]:
            versions: dict[str, list[int]] = {}
            for entry in replica.connection.statistics(deadline):
                versions.setdefault(entry["name"], []).append(int(entry["version"]))
            cards = {name: replica.model(name, "", deadline).card for name in sorted(versions)}
            return [
                {
                    "name": name,
                    "versions": sorted(versions[name]),
                    "task": card.task,
                    "modality": card.modality,
                    "channels": list(card.channels),
                    "card": None if card.task == "other" else json.loads(card.dumps()),
                }
                for name, card in cards.items()
            ]

        return self._replicas.call(attempt, deadline)

    def _segment(self, call: ModelCall, scan: Scan, options: SegmentOptions) -> Segmentation:
        model = call.model
        model.require_task("segmentation")
        card = call.version_card() if options.needs_card or model.minds_order_of(scan) else None
        chosen = options.check(model, card)
        model.check(scan := model.fitted(scan))
        found = [*scan.warnings, *model.warnings(scan, card)]
        refuse(found, options.accept)
        exchange = Exchange(call, scan, options.outputs(model, len(chosen)), options.parameters)
        try:
            volumes, report = exchange.run(self._transport)
        except MissingOutputError as error:
            raise (
                OutdatedServerError.of("probabilities") if options.probabilities else error
            ) from None
        options.confirm(report)
        report["warnings"][:0] = found
        if scan.picture:
            drop_units(report)
        enforce_findings(report, options.accept)
        volumes = {name: scan.as_given(volume) for name, volume in volumes.items()}
        if options.labels is not None:
            left_out = [label for label in card["labels"] if label not in chosen] if card else []
            report["subset"] = {"mask_channels": len(volumes[contract.MASK]), "left_out": left_out}
        if (shares := volumes.pop(contract.PROBABILITIES, None)) is not None:
            # A region is sized by the card, and a new version may have been loaded since.
            shares = shares[: len(report["labels"])].astype(np.float32)
        volumes = {name: v[0] if len(v) == 1 else v for name, v in volumes.items()}
        return Segmentation(
            volumes[contract.MASK], report, volumes.get(contract.CONTOUR), scan, shares
        )

    def _call(
        self,
        attempt: Callable[[ModelCall], T],
        name: str,
        version: int | None,
        deadline: Deadline,
        progress: OnProgress | None = None,
    ) -> T:
        def on(replica: Replica) -> T:
            call = ModelCall(replica, name, version, deadline, progress)
            try:
                return attempt(call)
            except UnknownModelError as error:  # it was unloaded after its config was read
                raise UnreachableError(str(error)) from error

        return self._replicas.call(on, deadline)

    def _ask(
        self,
        attempt: Callable[[ModelCall], ResultT],
        model: str | None,
        version: int | None,
        progress: OnProgress | None = None,
    ) -> ResultT:
        """As `_call`, for a result that must not depend on which replica gives it."""
        name, deadline = model or self._model, Deadline(self._timeout)
        if len(self._replicas.all) > 1 and (name, version) not in self._replicas.compared:
            self._identify(name, version, deadline, progress)
        asked_at = time.monotonic()
        result = self._call(attempt, name, version, deadline, progress)
        self._replicas.check_weights(result.report, asked_at, pinned=version is not None)
        return result

    def _describe(self, model: str | None = None, version: int | None = None) -> ModelInfo:
        deadline = Deadline(self._timeout)
        return self._call(lambda call: call.model, model or self._model, version, deadline)

    def _version_card(self, version: int | None) -> VersionCard | None:
        return self._call(ModelCall.version_card, self._model, version, Deadline(self._timeout))

    def _triton_version(self) -> str | None:
        """None behind a gateway that does not pass the question on."""
        deadline = Deadline(min(self._timeout, 5))
        with contextlib.suppress(ServerError):
            return self._replicas.call(lambda r: r.connection.triton_version(deadline), deadline)
        return None

    def _identify(
        self,
        model: str | None = None,
        version: int | None = None,
        deadline: Deadline | None = None,
        progress: OnProgress | None = None,
    ) -> ProbeReport:
        """A report that names the model's weights, seen to be the same on every live replica."""
        name, deadline = model or self._model, deadline or Deadline(self._timeout)

        def probe(replica: Replica) -> ProbeReport:
            return ModelCall(replica, name, version, deadline, progress).probe()

        report, replicas = (
            self._call(ModelCall.probe, name, version, deadline, progress),
            self._replicas,
        )
        for replica in replicas.all if len(replicas.all) > 1 else ():
            if replica in replicas.shunned():
                continue
            with contextlib.suppress(ServerUnavailableError):
                other = replicas.watched(replica, probe, deadline)["weights"]["sha256"]
                if other != report["weights"]["sha256"]:
                    raise DifferentWeightsError.of(name, report["weights"]["sha256"], other)
        replicas.compared.add((name, version))
        return report


def _reads_files(scan: object) -> bool:
    items = scan if isinstance(scan, list | tuple) else [scan]
    return any(isinstance(item, str | os.PathLike) for item in items)


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
