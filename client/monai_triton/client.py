"""The public client: it reads a scan, sends it to a replica, and gives back the result."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from numpy.typing import ArrayLike

from monai_triton.core import contract, errors
from monai_triton.core.card import VersionCard
from monai_triton.core.findings import parse_accept
from monai_triton.core.model_info import ModelInfo
from monai_triton.core.report import MODES, ClassificationReport, ProbeReport
from monai_triton.core.scan import Scan
from monai_triton.finding.reading import read_bytes, read_scan
from monai_triton.merging import Segmentations
from monai_triton.questions import Question
from monai_triton.remote import RemoteModel, answers_of, naming_scan
from monai_triton.result import Classification, Segmentation
from monai_triton.rpc.connection import Deadline, Endpoint, ProgressTimeout
from monai_triton.rpc.exchange import TRANSPORTS, ModelCall
from monai_triton.rpc.monitor import CallbackError, OnProgress, Progress, ServerMonitor
from monai_triton.rpc.options import SegmentOptions, label_texts
from monai_triton.rpc.replicas import PerProcess, Replica, Replicas

DEFAULT_URL = "grpc://localhost:8001"
DEFAULT_MODEL = "spleen_seg"
DEFAULT_TIMEOUT = ProgressTimeout(600)
# A scan in memory is read with these limits, and checked against the model's just before it is sent.
_ANY_DEPTH = contract.Limits(min_depth=1)
_SHM_PERMISSIONS = {"owner": 0o600, "group": 0o660, "all": 0o666}


class Client:
    """Calls the models of one Triton server, or of several replicas.

    Threads may share a client, and so may processes: forked or pickled, it connects anew in each.
    Use it in a `with` block, or call `close`, to release its shared memory.

    Args:
        url: `grpc://HOST:PORT` or `http://HOST:PORT`, or `grpcs://` or `https://` for TLS. A list
            names several replicas, and each call goes to the least busy one.
        model: The model that calls go to unless they name another.
        transport: How scans travel: `auto`, `shm`, `cuda-shm` or `wire`. `auto` uses shared memory
            if the server can see it, and otherwise sends bytes. The report says which, and why.
        timeout: The deadline of each call in seconds, retries included. If you give none, a call
            lasts as long as the server makes progress, and ends after 600 s without any.
        token: A bearer token, for a server behind a proxy that asks for one.
        ca_file: The certificate to trust for TLS, in place of the usual ones.
        shm_access: Who may open the shared memory that holds scans: `owner`, `group` or `all`.

    Raises:
        ValueError: An argument cannot be used. No server is called before the first request.

    Example:
        ```python
        with Client("grpc://localhost:8001") as client:
            result = client.segment("ct.nii.gz")
        result.save("spleen.nii.gz")
        ```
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
        ca_file = os.fspath(ca_file) if ca_file else None
        endpoints = [Endpoint.parse(url, token, ca_file) for url in urls]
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
        """Release the shared memory and the connections. The client cannot be used afterwards."""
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
            affine: For an array, the 4 x 4 matrix from voxel index to RAS+ millimetres.
            mode: `exact`, `focused` (only the windows around the wanted labels) or `fast`.
            keep_largest: Whether to keep only each label's largest part. By default, the model decides.
            contour: Whether to fetch the mask's outline too.
            labels: The labels to return, by name or by value. The others become 0. By default, all.
            probabilities: Whether to fetch each of those labels' probabilities too.
            series: Which series of a DICOM study to take: a UID, or rules such as `most-slices`.
            accept: Codes of refusals to pass over, such as `not_hounsfield`. The report lists them.
            model: The model's name. By default, the client's model.
            version: The model's version. By default, the newest.
            progress: Called in this thread with a `Progress`, twice a second and at the end. If it
                raises, the server stops its work on the scan, as it does after Ctrl-C.

        Returns:
            The mask on the scan's own grid, with the report of its measures.

        Raises:
            ScanError: The scan cannot be read or cannot give a right result, or the model cannot
                give what was asked for.
            ServerError: The server is unavailable, did not answer in time, or failed the request.
            ValueError: `mode` or a code in `accept` is unknown.
        """
        options = _options(mode, keep_largest, contour, labels, probabilities, accept)
        scan, transport = self._read(scan, affine, series, model, version), self._transport
        try:
            remote = self._remote(model, version, progress)
            result = remote.result_of(lambda call: Question(call, scan, options).ask(transport))
        except CallbackError as carried:
            raise carried.args[0] from carried.args[0].__cause__
        except errors.ScanError as error:
            raise naming_scan(scan, error) from None
        if progress:
            progress(Progress(1.0, 0.0))
        return result

    def segment_several(
        self,
        scan: Any,
        models: Iterable[str] | Mapping[str, Mapping[str, Any]],
        *,
        affine: ArrayLike | None = None,
        series: str | Sequence[str] = (),
        progress: Callable[[Progress], object] | None = None,
    ) -> Segmentations:
        """Segment one scan with several models. Each gives the mask that it would give alone.

        The scan is read and sent once, and a stage that several of the models share runs once.

        Args:
            scan: As for `segment`.
            models: The models' names. To give a model any of the options `version`, `mode`,
                `keep_largest`, `contour`, `labels`, `probabilities` and `accept`, pass a
                dictionary, such as `{"total": {"labels": ["liver"]}, "liver_segments": {}}`.
            affine: As for `segment`.
            series: As for `segment`.
            progress: As for `segment`. It covers all the models.

        Returns:
            Each model's result by its name. A model that fails does not stop the others.

        Raises:
            ScanError: The scan cannot be read.
            ServerError: The server is unavailable, did not answer in time, or lacks a model.
            ValueError: No model is named, or a `mode` or a code in `accept` is unknown.
        """
        names = [models] if isinstance(models, str) else list(dict.fromkeys(models))
        if not names:
            raise ValueError("models must name at least one model")
        given = {name: dict(models[name]) if isinstance(models, Mapping) else {} for name in names}
        versions = {name: own.pop("version", None) for name, own in given.items()}
        options = {name: _options(**own) for name, own in given.items()}
        scan = self._read(scan, affine, series, names[0], versions[names[0]])
        remotes = [self._remote(name, versions[name], progress) for name in names]
        try:
            answers = answers_of(remotes, scan, options, self._transport)
        except CallbackError as carried:
            raise carried.args[0] from carried.args[0].__cause__
        if progress:
            progress(Progress(1.0, 0.0))
        return Segmentations({name: answers[name] for name in names})

    def classify(
        self,
        file: str | os.PathLike[str] | bytes,
        *,
        model: str | None = None,
        version: int | None = None,
    ) -> Classification:
        """Classify one image file.

        Args:
            file: The path or the bytes of a JPEG, PNG or NIfTI file.
            model: The model's name. By default, the client's model.
            version: The model's version. By default, the newest.

        Returns:
            The most probable class, and each class's probability.

        Raises:
            ScanError: The file cannot be read, or does not suit the model.
            ServerError: The model is no classifier, or the server failed the request.
        """

        def attempt(call: ModelCall) -> Classification:
            call.model.require_task("classification")
            content = read_bytes(file, call.model.limits)
            try:
                return Classification(cast(ClassificationReport, call.send_file(content)))
            except errors.ScanError as error:
                name = "the image" if isinstance(file, bytes) else Path(file)
                raise errors.ScanError(f"{name}: {error}", error.code) from None

        return self._remote(model, version).result_of(attempt)

    def models(self) -> list[dict[str, Any]]:
        """List the models that the server has loaded.

        Returns:
            For each model, a dictionary of its `name`, `versions`, `task`, `modality`, `channels`
            and `card`. The card is None for a bare network, and for a model that is not ours.

        Raises:
            ServerError: The server is unavailable, or did not answer in time.
        """
        deadline = Deadline(self._timeout)

        def attempt(replica: Replica, _: ServerMonitor) -> list[dict[str, Any]]:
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

    def _read(
        self,
        scan: Any,
        affine: ArrayLike | None,
        series: str | Sequence[str],
        model: str | None,
        version: int | None,
    ) -> Scan:
        """Read a scan within the model's limits. One that is in memory needs no call of the server."""
        if isinstance(scan, Scan):
            return scan
        parts = scan if isinstance(scan, list | tuple) else [scan]
        has_files = any(isinstance(part, str | os.PathLike) for part in parts)
        info = self._describe(model, version) if has_files else None
        limits, channels = (info.limits, info.channels) if info else (_ANY_DEPTH, [])
        return read_scan(scan, affine=affine, series=series, limits=limits, channels=channels)

    def _remote(
        self, model: str | None, version: int | None, progress: OnProgress | None = None
    ) -> RemoteModel:
        name, deadline = model or self._model, Deadline(self._timeout)
        return RemoteModel(self._replicas, name, version, deadline, progress)

    def _describe(self, model: str | None = None, version: int | None = None) -> ModelInfo:
        return self._remote(model, version).call(lambda call: call.model)

    def _version_card(self, model: str | None, version: int | None) -> VersionCard | None:
        return self._remote(model, version).call(ModelCall.version_card)

    def _identify(
        self,
        model: str | None = None,
        version: int | None = None,
        progress: OnProgress | None = None,
        host: str | None = None,
    ) -> ProbeReport:
        remote = self._remote(model, version, progress)
        return remote.identify_through(self._remote(host or model, None, progress))

    def _triton_version(self) -> str | None:
        """Return Triton's version, or None behind a proxy that does not pass the question on."""
        deadline = Deadline(min(self._timeout, 5))
        with contextlib.suppress(errors.ServerError):
            return self._replicas.call(lambda r, _: r.connection.triton_version(deadline), deadline)
        return None


def _options(
    mode: str = "exact",
    keep_largest: bool | None = None,
    contour: bool = False,
    labels: str | int | Iterable[str | int] | None = None,
    probabilities: bool = False,
    accept: str | Iterable[str] = (),
) -> SegmentOptions:
    _check_choice("mode", mode, MODES)
    return SegmentOptions(
        mode, keep_largest, contour, label_texts(labels), probabilities, parse_accept(accept)
    )


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
