"""DICOMweb: Orthanc, behind a proxy on loopback that spoils its answers."""

import http.client
import json
import re
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pydicom
import pytest
from dicomweb_client import DICOMwebClient

from monai_triton import draft_manifest
from monai_triton.finding.found import FoundScan
from monai_triton_server.demo.phantom import Phantom
from tests.client.drafting.test_drafting import write_visit
from tests.client.formats.test_volumes import two_phases
from tests.support import background, free_port, left_flank, run, tool
from tests.support.cohort import AFFINE, block, command, rows, volume_ml, volumes
from tests.support.dicom import assert_valid, write_series
from tests.support.study import column, save_labels, write_manifest

LOGIN = "reader:hunter2"
JSON = "application/dicom+json"


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("orthanc")
    settings = {
        "HttpPort": port,
        "RemoteAccessAllowed": False,
        "DicomServerEnabled": False,
        "StorageDirectory": str(folder / "pacs"),
        "SyncStorageArea": False,
        "LimitFindResults": 4,  # it then gives five matches at most, on all pages together
        "Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"],
        "AuthenticationEnabled": True,
        "RegisteredUsers": dict([LOGIN.split(":")]),
    }
    (folder / "orthanc.json").write_text(json.dumps(settings))
    with background(tool("Orthanc"), folder / "orthanc.json", port=port):
        yield port


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        kind = (
            "store"
            if self.command == "POST"
            else "retrieve"
            if re.search(r"/series/[\d.]+$", self.path)
            else "search"
        )

        def forward():
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            plain = dict(self.headers) | {"Accept-Encoding": "identity"}
            upstream.request(self.command, self.path, body, plain)
            reply = upstream.getresponse()
            return reply.status, reply.headers.get("Content-Type", ""), reply.read()

        self.server.bodies += [len(body)] * (kind == "store")
        faults = self.server.faults.get(kind) or [lambda forward: forward()]
        status, content_type, content = faults.pop(0)(forward)
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


class Archive:
    def __init__(self, port, folder):
        self.direct, self.folder = (
            DICOMwebClient(f"http://{LOGIN}@127.0.0.1:{port}/dicom-web"),
            folder,
        )
        self.proxy = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.proxy.upstream, self.proxy.faults, self.proxy.bodies = port, {}, []
        self.url = f"http://{LOGIN}@127.0.0.1:{self.proxy.server_port}/dicom-web"

    def hold(self, files):
        slices = [pydicom.dcmread(file) for file in files]
        self.direct.store_instances(slices)
        self.study = slices[0].StudyInstanceUID
        return slices[0].SeriesInstanceUID

    def call(self, phantom=None):
        phantom = phantom or block(slices=10)
        uid = self.hold(write_series(phantom.voxels, AFFINE, self.folder / "ct"))
        return uid, "--pacs", self.url, "--store", "-o", self.folder / "out"

    def segs(self):
        found = self.direct.search_for_series(self.study, search_filters={"Modality": "SEG"})
        return [
            self.direct.retrieve_series(self.study, s["0020000E"]["Value"][0])[0] for s in found
        ]


@pytest.fixture
def archive(orthanc, tmp_path, monkeypatch):
    monkeypatch.setattr("urllib3.Retry.get_backoff_time", lambda _: 0)
    archive = Archive(orthanc, tmp_path)
    with archive.proxy:
        threading.Thread(target=archive.proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield archive
        archive.proxy.shutdown()


def reply(status, content_type="text/plain", content=b"no"):
    return lambda forward: (status, content_type, content)


def changed(status=None, content_type=None, change=lambda content: content):
    def fault(forward):
        real = forward()
        return status or real[0], content_type or real[1], change(real[2])

    return fault


def without_last_instance(content):
    boundary = content.lstrip().split(b"\r\n")[0]
    parts = content.split(boundary)
    return boundary.join([*parts[:-2], parts[-1]])


def test_a_series_comes_from_orthanc_and_its_seg_goes_back_once(bright, archive, tmp_path):
    uid, *call = archive.call()
    said = bright(uid, "1.2.3", *call, status=1)
    assert "0 series with the UID 1.2.3" in said.stderr
    assert "done earlier" in bright(uid, *call).stdout and len(archive.proxy.bodies) == 1
    (seg,) = archive.segs()
    seg.save_as(tmp_path / "stored.dcm")
    assert_valid(tmp_path / "stored.dcm", block(slices=10).spleen, AFFINE)
    refused = bright(uid, *call, "--pacs", archive.url.replace("hunter2", "x"), status=1)
    assert "HTTP 401" in refused.stderr and volumes(tmp_path / "out") == [
        volume_ml(block(slices=10))
    ]
    assert "hunter2" not in said.stdout + said.stderr + (tmp_path / "out/results.csv").read_text()
    assert (tmp_path / "out").stat().st_mode & 0o077 == 0


FAILED = {"00081198": {"vr": "SQ", "Value": [{"00081197": {"vr": "US", "Value": [0xA700]}}]}}
ANOTHER = {"00081199": {"vr": "SQ", "Value": [{"00081155": {"vr": "UI", "Value": ["1.2.3"]}}]}}
LOGIN_PAGE = reply(200, "text/html", b"<html>Please log in</html>")


@pytest.mark.parametrize(
    ("kind", "faults", "cause"),
    [
        (
            "store",
            [reply(202, f"{JSON}; charset=utf-8", json.dumps(FAILED).encode())],
            r"refused the SEG \(reason 0xa700",
        ),
        ("store", [reply(200, JSON, json.dumps(ANOTHER).encode())], "did not confirm"),
        ("store", [reply(200, JSON, b"")], "did not confirm"),
        ("store", [LOGIN_PAGE], "did not confirm"),
        ("store", [reply(409)], r"refused the SEG \(HTTP 409"),
        ("store", [reply(503)] * 5, "HTTP 503: it stayed busy"),
        ("retrieve", [reply(429)] * 5, "HTTP 429: it stayed busy"),
        ("retrieve", [changed(206, change=without_last_instance)], "only part of the series"),
        (
            "retrieve",
            [changed(change=without_last_instance)],
            "lists 10 instances of the series, but sent 9",
        ),
        ("retrieve", [changed(change=lambda content: content[:-600])], "truncated"),
        ("retrieve", [LOGIN_PAGE], "no DICOMweb answer"),
        ("search", [reply(504)] * 5, "HTTP 504: it stayed busy"),
        ("search", [LOGIN_PAGE], "no DICOMweb answer"),
    ],
)
def test_a_fault_is_one_line_and_the_next_run_mends_it(
    bright, archive, tmp_path, kind, faults, cause
):
    call, archive.proxy.faults[kind] = archive.call(), list(faults)
    (line,) = (s for s in bright(*call, status=1).stderr.splitlines() if not s.startswith("See "))
    assert re.search(cause, line) and re.search(cause, rows(tmp_path / "out")[0]["error"])
    assert not archive.segs() and len(list(tmp_path.glob("out/*.nii.gz"))) == (kind == "store")
    bright(*call)
    assert len(archive.segs()) == len(rows(tmp_path / "out")) == 1
    assert volumes(tmp_path / "out") == [volume_ml(block(slices=10))]


@pytest.mark.parametrize("fault", [changed(409), changed(content_type=f"{JSON}; charset=utf-8")])
def test_a_store_counts_when_the_archive_names_the_instance(bright, archive, fault):
    call, archive.proxy.faults["store"] = archive.call(), [fault]
    bright(*call)
    assert len(archive.segs()) == 1


def test_an_empty_mask_is_not_stored(bright, archive):
    call = archive.call(Phantom(block().voxels.clip(max=0), None, AFFINE))
    assert "the mask is empty" in bright(*call, "--format=dicom-sr").stderr
    bright(*call)
    assert not archive.segs() and not archive.proxy.bodies


def test_a_search_without_a_count_is_asked_for_the_instances(bright, archive):
    call = archive.call()
    archive.proxy.faults["search"] = [changed(change=lambda c: c.replace(b"00201209", b"00201208"))]
    archive.proxy.faults["retrieve"] = [changed(change=without_last_instance)]
    assert "but sent 9" in bright(*call, status=1).stderr


def test_busy_replies_are_retried_with_the_whole_body(bright, archive, monkeypatch):
    # A SEG of over 1 MB, which dicomweb-client would send in chunks.
    voxels = np.full((1000, 900, 10), -1000, np.int16)
    voxels[:20, :20] = 100
    call = archive.call(Phantom(voxels, None, AFFINE))
    archive.proxy.faults = {
        "store": [reply(503), reply(408)],
        "retrieve": [reply(429)],
        "search": [reply(503)],
    }
    bright(*call)
    assert (
        len(archive.proxy.bodies) == 3
        and min(archive.proxy.bodies) == max(archive.proxy.bodies) > 10**6
    )
    assert archive.segs()[0].pixel_array.sum() == 4000


def test_the_volumes_of_a_series_are_chosen_in_a_pacs_too(bright, archive, tmp_path):
    folder = two_phases(tmp_path / "ct", 2.5, "one after the other", "AcquisitionNumber")
    call = (archive.hold(folder.iterdir()), "--pacs", archive.url, "-o", tmp_path / "out")
    assert "2 volumes to choose from" in command("segment", *call, "--dry-run", status=1).stderr
    assert "2 volumes to choose from" in bright(*call, status=1).stderr
    bright(*call, "--series=all")
    assert [float(row["volume_ml"]) for row in rows(tmp_path / "out")] == [
        volume_ml(block(n)) for n in range(2)
    ]


def test_ca_file_reaches_the_pacs(bright, archive, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    run(
        *(tool("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=pacs"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate),
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = archive.proxy.get_request
    archive.proxy.get_request = lambda: (
        context.wrap_socket(accept()[0], server_side=True),
        ("", 0),
    )
    archive.url = archive.url.replace("http:", "https:")
    call = archive.call()
    assert "check --ca-file" in bright(*call, status=1).stderr
    bright(*call, "--ca-file", certificate)
    assert len(archive.segs()) == 1


def test_a_manifest_may_name_series_in_a_pacs(bright, archive, tmp_path):
    uid, *call = archive.call()
    reference = save_labels(block(slices=10).spleen, tmp_path / "label.nii")
    lines = ("case", "image", "reference"), ("007", uid, reference), ("008", "1.2.3", "")
    file = write_manifest(tmp_path / "cases.csv", *lines)
    for earlier in (False, True):
        assert ("done earlier" in bright("--manifest", file, *call, status=1).stdout) == earlier
    assert "0 series with the UID 1.2.3" in column(tmp_path / "out", "error")["008"]
    command("evaluate", tmp_path / "out")
    assert column(tmp_path / "out", "dice", "evaluation.csv") == {"007": "1.0", "008": ""}


@pytest.mark.slow
def test_a_series_is_fetched_once_for_several_models_and_each_seg_is_stored(
    bright, archive, monkeypatch
):
    phantom, fetched, real = left_flank(), [], FoundScan.read
    monkeypatch.setattr(FoundScan, "read", lambda *given: fetched.append(1) or real(*given))
    uid = archive.hold(write_series(phantom.voxels, phantom.affine, archive.folder / "ct"))
    call = (uid, "--pacs", archive.url, "--store", "-o", archive.folder / "out")
    bright(*call, "--model=bright", "--model=spleen_seg", "--merge")
    assert len(fetched) == 1 and len({seg.SOPInstanceUID for seg in archive.segs()}) == 2
    assert len(list(archive.folder.glob("out/merged/*_mask.nii.gz"))) == 1


def test_a_manifest_is_drafted_from_a_query_page_by_page(bright, archive, tmp_path):
    visits = [("Q1", "20230607"), ("Q1", "20190331"), ("Q1", "20150101"), ("Q11", "20200101")]
    for seed, (id, date) in enumerate(visits):
        files = write_visit(tmp_path / str(seed), seed, date, PatientID=id)
        archive.hold(files if seed < 2 else files[1:6])
    first_only = changed(change=lambda content: json.dumps(json.loads(content)[:1]).encode())
    archive.proxy.faults["search"] = [first_only] * 2 + [changed()] * 99
    ask = ("manifest", "--pacs", archive.url, "--date=2019..", "--modality=ct", "--patient-id")
    said = command(*ask, "Q1,Q2", "-o", file := tmp_path / "cases.csv", status=1)
    assert "no such study for Q2" in said.stderr and "8 scan(s) of 2 case(s)" in said.stdout
    assert "hunter2" not in said.stderr and file.stat().st_mode & 0o077 == 0
    assert not re.search("Q1|Doe|2019-?0331", file.read_text())
    assert "needs --pacs" in command("segment", "--manifest", file, "--dry-run", status=1).stderr
    archive.proxy.faults.clear()
    bright("--manifest", file, "--pacs", archive.url, "-o", tmp_path / "out", "--identify")
    assert {
        (r["visit"], r["study_date"], float(r["volume_ml"])) for r in rows(tmp_path / "out")
    } == {
        ("1", "2019-03-31", volume_ml(block(1, 10))),
        ("2", "2023-06-07", volume_ml(block(0, 10))),
    }
    found = draft_manifest(
        out=tmp_path / "one.xlsx", pacs=archive.url, accessions="0037788", identify=True
    )
    assert [(row["dicom_patient_id"], row["dicom_study_description"]) for row in found] == [
        ("Q11", "Doe 20200101")
    ]
    uids = [row["series_uid"] for row in rows(tmp_path / "out")]
    said = command("segment", *uids, "--pacs", archive.url, "--series=date<2020", "--dry-run")
    assert said.stdout.count("take ") == said.stderr.count("not chosen") == 1


def test_a_draft_has_the_studies_that_the_archive_cuts_off(archive, tmp_path):
    times = [("19990101", f"0{hour}0000.5") for hour in range(7)]
    for at, (day, time) in enumerate([*times, *((f"19990{n}01", "") for n in range(2, 9))]):
        when = {"StudyDate": day, "StudyTime": time}
        archive.hold(write_series(block().voxels, AFFINE, tmp_path / str(at), keep=[0, 1], **when))
    assert len(archive.direct.search_for_studies(search_filters={"StudyDate": "-19991231"})) == 5
    found = draft_manifest(
        out=tmp_path / "cases.csv", pacs=archive.url, date="1999", modalities="CT"
    )
    assert [row["visit"] for row in found] == list(range(1, 15))
