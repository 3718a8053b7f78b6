"""Several readers' labels, submitted to the gateway by MONAI Label's own client."""

import http.client
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from monai_triton import evaluate
from tests.client.web.viewers import gateway, plugin
from tests.support import save_nifti
from tests.support.cohort import block, contents
from tests.support.dicom import itk_volume
from tests.support.study import save_labels

pytestmark = pytest.mark.ci

INFO = {"label_info": [{"name": "spleen", "idx": 1}]}


def drawn(rows):
    """The true mask, without that many of its 5 rows."""
    mask = block().spleen.copy()
    mask[4 : 4 + rows] = False
    return mask


def holds(file, rows):
    return np.array_equal(itk_volume(file)[0], drawn(rows))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("readers") / "data"


@pytest.fixture(scope="module")
def url(server, data):
    with gateway(server.grpc_url, data.parent) as url:
        yield url


@pytest.fixture
def slicer(url, tmp_path):
    return lambda reader=None, at=url: plugin().MONAILabelClient(at, str(tmp_path), reader)


@pytest.fixture
def submit(slicer, url, tmp_path):
    """Upload a scan and submit its label, from a new Slicer window."""
    windows = iter(range(999))

    def submit(reader, name, rows, scan=None, at=url):
        window = tmp_path / f"slicer-monai-label2025-01-02_10+11+12.{next(windows):03}"
        label, client = save_labels(drawn(rows), window / "label.nii.gz"), slicer(reader, at)
        sent = shutil.copy(scan, window) if scan else save_nifti(block(), window / "scan.nii.gz")
        client.upload_image(str(sent), name)
        return client.save_label(name, str(label), params=dict(INFO))

    return submit


def test_each_reader_is_a_rater_and_none_displaces_another(submit, slicer, data, bright, tmp_path):
    anna = submit("anna", "case 1", 0)
    first = (data / anna["label"]).read_bytes()
    # Ben's Slicer saves the same scan in another format.
    image = sitk.ReadImage(save_nifti(block(), tmp_path / "scan.nii"))
    sitk.WriteImage(image, again := tmp_path / "scan.nrrd")
    assert submit("ben", "Case 1", 1, again) == {
        "image": "Case 1",
        "reader": "ben",
        "label": "labels/ben/case_1.seg.nrrd",
        "scan": "scans/case_1.nii.gz",
    }
    plain = data / "labels/case_1.seg.nrrd"
    assert plain.read_bytes() == (data / anna["label"]).read_bytes() == first
    assert not list(data.glob("earlier/case_1.*"))
    assert submit("Anna", "case 1", 2)["label"] == anna["label"] and holds(plain, 2)
    assert [file.read_bytes() for file in data.glob("earlier/case_1.*")] == [first]
    assert holds(slicer().download_label("case 1", "anna"), 2)
    assert holds(slicer().download_label("Case 1", "ben"), 1)
    with pytest.raises(plugin().MONAILabelClientException, match=r"404.*ID as the tag"):
        slicer("anna").download_label("case 1", "final")

    alone = submit("ben", "case 2", 0, save_nifti(block(1), tmp_path / "other.nii.gz"))
    bright(data / anna["scan"], data / alone["scan"], "-o", results := tmp_path / "results")
    with pytest.warns(UserWarning) as notices:
        firsts = evaluate(results, reference=f"{data}/labels/{{case}}.seg.nrrd")
    assert [row["dice"] for row in firsts] == pytest.approx([6 / 8, 10 / 11], abs=1e-4)
    (notice,) = (str(n.message) for n in notices if "other readers" in str(n.message))
    assert "not scored: case_1;" in notice
    with pytest.warns(UserWarning, match="without scores: case_2"):
        scores = evaluate(results, reference=notice.split("'")[-2])
    assert [(row["case"], row["rater"], row["status"]) for row in scores] == [
        ("case_1", "anna", "ok"),
        ("case_1", "ben", "ok"),
        ("case_2", "anna", "no_reference"),
        ("case_2", "ben", "ok"),
    ]
    dice = [row["dice"] for row in (*scores[:2], scores.rater_agreement[0])]
    assert dice == pytest.approx([6 / 8, 8 / 9, 6 / 7], abs=1e-4)


def test_a_reader_gets_no_label_of_another_scan_of_that_name(submit, slicer, tmp_path):
    submit("cleo", "2: Abdomen", 1)
    submit("dan", "2: Abdomen", 2, other := save_nifti(block(1), tmp_path / "other.nii.gz"))
    assert holds(slicer().download_label("2: Abdomen", "dan"), 2)
    submit("CLEO", "2: Abdomen", 3, other)
    assert holds(slicer().download_label("2: Abdomen", "CLEO"), 3)
    assert holds(slicer().download_label("2: Abdomen", "cleo"), 1)


def test_people_without_an_id_lose_nothing(submit, slicer, url, data, tmp_path):
    for rows, reader in enumerate(("user-xyz", "user-xyz", None)):
        assert submit(reader, "nameless", rows)["reader"] == "(unnamed)"
    earlier = [itk_volume(file)[0].sum() for file in data.glob("earlier/nameless.*")]
    assert sorted(earlier) == [drawn(1).sum(), drawn(0).sum()]

    def put(path, part, file):
        form = {"params": json.dumps(INFO | {"client_id": "user-xyz"})}
        kind, body = plugin().MONAILabelUtils.encode_multipart_formdata(form, {part: str(file)})
        connection = http.client.HTTPConnection(url[7:], source_address=("127.0.0.2", 0))
        connection.request("PUT", f"{path}?image=nameless", body, {"Content-Type": kind})
        return json.load(connection.getresponse())

    put("/datastore/", "file", save_nifti(block(), tmp_path / "scan.nii.gz"))
    kept = put("/datastore/label", "label", save_labels(drawn(3), tmp_path / "label.nii.gz"))
    assert kept["label"] == "labels/(unnamed) at 127.0.0.2/nameless.seg.nrrd"
    assert holds(data / kept["label"], 3) and holds(data / "labels/nameless.seg.nrrd", 3)
    assert holds(slicer().download_label("nameless", "user-xyz"), 2)
    submit("fay", "nameless", 4)
    submit(None, "nameless", 0)
    assert holds(data / "labels/nameless.seg.nrrd", 4) and holds(data / kept["label"], 3)
    (replaced,) = data.glob("earlier/nameless.*.(unnamed) at 127.0.0.2.seg.nrrd")
    assert holds(replaced, 3)


def test_any_ids_at_once_get_a_label_each(submit, slicer, data):
    names = ["李医生", "डॉ. शर्मा", "a/b", "a\\b", "a_b", "../up", ".x", "NUL", "{case}", "[a]"]
    names += ["odd.seg.nrrd", "data file: x", "医" * 63 + "a", "医" * 63 + "b"]
    unfit = ["..", "(unnamed)", "a\n\nb", "a\0b", "x" * 5000, "x" * 5001]
    readers, name = [*names, *unfit], "odd"
    with ThreadPoolExecutor(8) as pool:
        kept = list(pool.map(lambda k: submit(readers[k], name, k % 4), range(len(readers))))
    files = [data / reply["label"] for reply in kept]
    assert len(set(files)) == len(readers) and {f.parent.parent for f in files} == {data / "labels"}
    assert [reply["reader"] for reply in kept[: len(names)]] == names
    assert {reply["scan"] for reply in kept} == {"scans/odd.nii.gz"}
    for k, (reader, reply, file) in enumerate(zip(readers, kept, files, strict=True)):
        assert file.read_bytes().split(b"\n")[1].decode().endswith(f" by {reply['reader']}")
        assert Path(slicer().download_label(name, reader)).read_bytes() == file.read_bytes()
        assert holds(file, k % 4) and file.parent.name != "(unnamed)"
    assert not list(data.glob("earlier/odd.*"))
    assert "\ud800" not in submit("\ud800", "not text", 0)["reader"]


def test_one_readers_labels_at_once_are_all_kept(submit, data):
    with ThreadPoolExecutor(4) as pool:
        (label,) = set(pool.map(lambda rows: submit("eve", "race", rows)["label"], range(4)))
    files = [data / label, *data.glob("earlier/race.*")]
    assert sorted(itk_volume(file)[0].sum() for file in files) == [
        drawn(3 - k).sum() for k in range(4)
    ]
    assert (data / "labels/race.seg.nrrd").read_bytes() == files[0].read_bytes()


def test_all_readers_share_the_quota(submit, server, tmp_path):
    scan = save_nifti(block(), tmp_path / "scan.nii.gz")
    data, quota = tmp_path / "g/data", 5 * scan.stat().st_size + 1000
    with (
        gateway(server.grpc_url, data.parent, f"--quota-gb={quota / 1e9:.9f}") as url,
        pytest.raises(plugin().MONAILabelClientException, match="no room for more labels"),
    ):
        for k in range(99):
            before = contents(data / "labels")
            submit("ab"[k % 2], "full", k % 3, scan, url)
    kept = [f for part in ("labels", "scans", "earlier") for f in data.glob(f"{part}/**/*.*")]
    assert k > 1 and contents(data / "labels") == before
    assert sum(map(os.path.getsize, kept)) <= quota
