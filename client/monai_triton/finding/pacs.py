"""A PACS, over DICOMweb: fetch a series by its UID, and store a result back."""

import contextlib
import io
import logging
import os
import ssl
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.scan import Scan
from monai_triton.extras import needs_extra
from monai_triton.finding.found import Findings, FoundScan, NotRead
from monai_triton.finding.selection import NOT_CHOSEN, Rules, Series
from monai_triton.finding.studies import describe
from monai_triton.formats.dicom.reading.volumes import Volume, split
from monai_triton.formats.dicom.slices import FileSummary, NotASlice
from monai_triton.formats.files import File, reading
from monai_triton.rpc.connection import check_token

with needs_extra("dicom", "DICOMweb"):
    import pydicom
    import requests
    from dicomweb_client import DICOMwebClient

    from monai_triton.formats.dicom.reading import header
    from monai_triton.formats.dicom.reading.series import read_volume

logging.getLogger("dicomweb_client").addHandler(logging.NullHandler())
_INSTANCE_UID, _STUDY_UID, _SERIES_UID, _INSTANCES = "00080018", "0020000D", "0020000E", "00201209"
_OF_STUDY = ("PatientBirthDate", "StudyDescription")  # which a search gives only on request
_OF_SERIES = ("SeriesDescription",)
_NO_SLICES = "it holds no slices of a volume"
_BUSY = (408, 429, 502, 503, 504)
_ATTEMPTS = 5
_LONGEST_WAIT_S = 30
_FAILURES_AT_START = 3  # so many show that the PACS or the login is at fault, and not a series
_PARTIAL_CONTENT, _CONFLICT = 206, 409
_MEANINGS = dict.fromkeys(_BUSY, f": it stayed busy through {_ATTEMPTS} attempts")
_MEANINGS[_PARTIAL_CONTENT] = ": it sent only part of the series"


class PacsError(MonaiTritonError):
    """The PACS failed, which says nothing about the scan."""


class _Retry(Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        try:
            return min(super().parse_retry_after(retry_after), _LONGEST_WAIT_S)
        except InvalidHeader:
            return 1


class _Adapter(requests.adapters.HTTPAdapter):
    """Adds a timeout and retries, since dicomweb-client's own retry sends a large body once."""

    def __init__(self, trusted: ssl.SSLContext | None, timeout_s: float) -> None:
        self._trusted, self._timeout_s = trusted, timeout_s
        retry = _Retry(
            total=_ATTEMPTS - 1,
            connect=1,
            read=0,
            other=0,
            status_forcelist=_BUSY,
            allowed_methods=None,  # storing an instance twice does no harm
            backoff_factor=0.25,
            raise_on_status=False,
        )
        super().__init__(max_retries=retry)

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs, ssl_context=self._trusted)

    def proxy_manager_for(self, *args: Any, **kwargs: Any) -> Any:
        return super().proxy_manager_for(*args, **kwargs, ssl_context=self._trusted)

    def send(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs["timeout"] = self._timeout_s
        response = super().send(request, *args, **kwargs)
        if response.status_code == _PARTIAL_CONTENT:
            raise requests.HTTPError(response=response)
        # dicomweb-client takes a reply for empty unless its type is spelled just so.
        kind = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        if not kind.startswith("multipart/"):
            response.headers["Content-Type"] = kind
        return response


class Pacs:
    """A DICOMweb service. `url` may hold `user:password@`, which no message or record repeats."""

    def __init__(
        self, url: str, token: str | None, timeout_s: float, ca_file: Path | None = None
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("--pacs takes the http:// or https:// URL of a DICOMweb service")
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
        self._login = parts.username and (unquote(parts.username), unquote(parts.password or ""))
        check_token(token, "MONAI_TRITON_PACS_TOKEN")
        self._token, self._timeout_s = token, timeout_s
        self._trusted = None
        if ca_file:  # added to the system's certificates, since it may be meant only for Triton
            self._trusted = ssl.create_default_context()
            try:
                self._trusted.load_verify_locations(os.fspath(ca_file))
            except OSError as error:
                raise ValueError(f"{ca_file} is no certificate file: {error.strerror}") from error

    @classmethod
    def at(cls, url: str, timeout_s: float, ca_file: Path | None) -> "Pacs":
        """Return the archive at `url`, with any token that the environment has for it."""
        return cls(url, os.environ.get("MONAI_TRITON_PACS_TOKEN"), timeout_s, ca_file)

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        with requests.Session() as session:
            session.auth = self._login or None
            for scheme in ("http://", "https://"):
                session.mount(scheme, _Adapter(self._trusted, self._timeout_s))
            headers = {"Authorization": f"Bearer {self._token}"} if self._token else None
            client = DICOMwebClient(self.url, session=session, headers=headers)
            client.set_http_retry_params(retry=False)
            try:
                yield client
            except requests.HTTPError as error:
                status = error.response.status_code
                meaning = _MEANINGS.get(status, "")
                raise PacsError(f"{self.url} answered with HTTP {status}{meaning}") from error
            except requests.exceptions.SSLError as error:
                raise PacsError(f"TLS with {self.url} failed; check --ca-file") from error
            except (MonaiTritonError, MemoryError):
                raise
            except Exception as error:  # a reply that is not DICOMweb may raise any type
                raise PacsError(
                    f"{self.url} gives no DICOMweb answer, or only part of one ({type(error).__name__})"
                ) from error

    def find_all(self, uids: list[str], rules: Rules, look_inside: bool) -> Findings:
        """Return the scans of all the series, or raise if the PACS fails from the start."""
        scans, left = list[FoundScan](), list[NotRead]()
        for uid in dict.fromkeys(uids):
            scans += (found := self.find(uid, rules, look_inside=look_inside))
            left += [] if found else [NotRead(f"{self.url}/series/{uid}", NOT_CHOSEN)]
            faults = [s.error for s in scans[:_FAILURES_AT_START] if isinstance(s.error, PacsError)]
            if len(scans) == len(faults) == _FAILURES_AT_START:
                raise faults[-1]
        if left and not scans:
            error = ScanError("it is not in the dates that --series takes", "series")
            scans.append(FoundScan(left.pop(0).name, "series", (), error))
        return Findings(scans, left)

    def find(self, uid: str, rules: Rules, *, look_inside: bool) -> list[FoundScan]:
        """Return a series' scans. Without `look_inside`, it is one volume until it is read."""
        name = f"{self.url}/series/{uid}"
        stem = "".join(c for c in uid if c in "0123456789.")[:64].lstrip(".") or "series"
        series = None
        try:
            series = self._series(uid)
            volumes = [each for each, _ in self.volumes(series, name)] if look_inside else []
            if look_inside and not volumes:
                raise ScanError(f"{name}: {_NO_SLICES}", "not_a_volume")
            chosen = replace(rules, uids=frozenset()).choose(volumes)
            if len(volumes) < 2 and chosen == volumes:
                return [FoundScan(name, stem, (), partial(self._read, series, 0, name), series)]
        except ScanError as error:
            return [FoundScan(name, stem, (), error)]
        except PacsError as error:
            return [FoundScan(name, stem, (), error, series)]
        rest, scans = tuple(volume for volume in volumes if volume not in chosen), []
        for volume in chosen:
            load = partial(self._read, series, volume.volume, name)
            shown = replace(volume, number="")
            scans.append(FoundScan(name, stem + volume.volume_suffix, (), load, shown, rest))
        return scans

    def _series(self, uid: str) -> Series:
        with self._client() as client:
            matches = client.search_for_series(search_filters={"SeriesInstanceUID": uid})
            matches = [match for match in matches if _value(match, _SERIES_UID) == uid]
            if len(matches) != 1:
                raise ScanError(
                    f"{self.url} has {len(matches)} series with the UID {uid}", "series"
                )
            study, count = (_value(matches[0], tag) for tag in (_STUDY_UID, _INSTANCES))
            count = count or len(_instances(client, study, uid))
            return Series(uid, study, "", "", "", None, int(count))

    def search(self, filters: dict[str, str], study_uid: str = "") -> dict[str, pydicom.Dataset]:
        """Return the studies that match, or else a study's series, by their UID."""
        with self._client() as client:
            ask = partial(client.search_for_studies, fields=_OF_STUDY)
            if study_uid:
                ask = partial(client.search_for_series, study_uid, fields=_OF_SERIES)
            ask = partial(ask, search_filters=filters)
            matches = _paged(ask, _SERIES_UID if study_uid else _STUDY_UID)
            return {uid: _dataset(match) for uid, match in matches.items()}

    def volumes(self, series: Series, name: str) -> list[tuple[Series, Volume]]:
        """Return a series' volumes by its headers. A scout or a series of pictures has none."""
        with self._client() as client:
            summaries = []
            for entry in client.retrieve_series_metadata(series.study_uid, series.uid):
                file = File(Path(_value(entry, _INSTANCE_UID)))
                summaries.append(header.summarise_header(file, _dataset(entry)))
        self._check_whole(series, len(summaries))
        with reading(name):
            return _split(summaries) if any(s.slices or s.problem for s in summaries) else []

    def _check_whole(self, series: Series, received: int) -> None:
        if received < series.slices:
            raise PacsError(
                f"{self.url} lists {series.slices} instances of the series, but sent {received}"
            )

    def _read(self, series: Series, volume: int, name: str, limits: Limits) -> Scan:
        """Fetch the series and read one volume, counted from 1. With 0 there must be only one."""
        files, total = {}, 0
        with self._client() as client:
            as_stored = (("application/dicom", "*"),)
            for dataset in client.iter_series(series.study_uid, series.uid, media_types=as_stored):
                buffer, uid = io.BytesIO(), str(dataset.SOPInstanceUID)
                dataset.save_as(buffer)
                limits.check_bytes(total := total + buffer.tell())
                files[uid] = File(Path(uid), content=buffer.getvalue())
        self._check_whole(series, len(files))
        try:
            with reading(name):
                volumes = _split([header.summarise(file) for file in files.values()])
                if not volume:
                    Rules().choose([described for described, _ in volumes])
                return read_volume(volumes[max(volume - 1, 0)][1], name, limits)
        except ScanError as error:
            if error.code == "unreadable":  # the transfer may have been cut short
                raise PacsError(str(error)) from error
            raise

    def store(self, content: bytes) -> None:
        """Store a DICOM file. It counts as stored only when the archive names the instance."""
        dataset = pydicom.dcmread(io.BytesIO(content))
        uid, reason = dataset.SOPInstanceUID, ""
        with self._client() as client:
            client.set_chunk_size(2 * len(content) + 2**20)  # in one piece, which can be resent
            try:
                reply = client.store_instances([dataset])
                named = reply.get("ReferencedSOPSequence") or []
                if failures := reply.get("FailedSOPSequence") or []:
                    reason = f" (reason {failures[0].get('FailureReason') or 0:#06x})"
                stored = _is_listed(uid, named) and not _is_listed(uid, failures)
            except requests.HTTPError as error:  # some archives give 409 for what they already have
                if error.response.status_code != _CONFLICT:
                    raise
                there = _instances(client, dataset.StudyInstanceUID, dataset.SeriesInstanceUID)
                stored, reason = uid in there, " (HTTP 409)"
        if not stored:
            verdict = "refused" if reason else "did not confirm that it stored"
            raise PacsError(f"{self.url} {verdict} the {dataset.Modality}{reason}")


def _instances(client: Any, study_uid: str, series_uid: str) -> set[str]:
    return set(_paged(partial(client.search_for_instances, study_uid, series_uid), _INSTANCE_UID))


def _paged(ask: Callable[..., list[Any]], tag: str) -> dict[str, Any]:
    """Return all of a search's matches by their UID, page by page. Some archives ignore the offset."""
    matches, offset, page = dict[str, Any](), 0, list[Any]()
    # Orthanc ignores an offset that comes without a limit.
    while page := ask(offset=offset or None, limit=len(page) or None):
        count, offset = len(matches), offset + len(page)
        matches |= {_value(entry, tag): entry for entry in page}
        if len(matches) == count:
            break
    return matches


def _dataset(entry: dict[str, Any]) -> pydicom.Dataset:
    standard = {tag: value for tag, value in entry.items() if int(tag[:4], 16) % 2 == 0}
    return pydicom.Dataset.from_json(standard, lambda *_: b"")


def _is_listed(uid: str, items: list[pydicom.Dataset]) -> bool:
    return any(item.get("ReferencedSOPInstanceUID") == uid for item in items)


def _value(entry: dict[str, Any], tag: str) -> Any:
    return (entry.get(tag, {}).get("Value") or [""])[0]


def _split(summaries: list[FileSummary]) -> list[tuple[Series, Volume]]:
    """Return the volumes of a series, or refuse a series that is not one patient's slices."""
    if problem := next((summary.problem for summary in summaries if summary.problem), None):
        raise problem
    placed = [summary for summary in summaries if summary.slices]
    if not placed:
        raise ScanError(_NO_SLICES, "not_a_volume")
    if not all(summary.patient.may_be(placed[0].patient) for summary in placed):
        raise ScanError("its images are of different patients", "not_a_volume")
    volumes = split([image for summary in placed for image in summary.slices], placed[0].modality)
    others = Counter(s.not_a_slice for s in summaries if s.not_a_slice != NotASlice.LOCALIZER)
    for volume in volumes:
        volume.passed_over += [
            f"{n} instance(s), each {what}" for what, n in others.items() if what
        ]
    return list(describe(placed[0], volumes))
