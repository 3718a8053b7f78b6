"""The gateway, called as the plugins call it."""

import contextlib
import csv
import http.client
import io
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import nibabel
import numpy as np
import psutil
import pydicom
import pytest
import requests
import SimpleITK as sitk

from benchmarks.peers import Orthanc
from benchmarks.serve import wait_until
from monai_triton.web.gateway.home import scratch
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.demo.phantom import Phantom, make_phantom
from tests.client.formats.test_volumes import two_phases
from tests.client.test_other_models import BIASES, SLOPES, TRUTH, VOXELS, linear_bundle
from tests.client.web.viewers import gateway, plugin
from tests.support import free_port, save_nifti, serving, tool
from tests.support.bundles import bright_bundle, pred
from tests.support.cohort import AFFINE, block, command
from tests.support.dicom import POSES, itk_volume, posed, write_series
from tests.support.replicas import Second

pytestmark = pytest.mark.ci

PAGE = "http://viewer.example:3000"
OHIF = {"result_extension": ".nrrd", "result_dtype": "uint8", "result_compress": False}
GAPS = {"spleen": 2, "kidney_left": 7, "Läsion <b>": 300}
# Its axes run in another order than RAS, and two of them backwards.
TURNED = np.array([[0, 0, -5.0, 40], [3, 0, 0, 30], [0, -4, 0, -20], [0, 0, 0, 1]])


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    top, argmax = tmp_path_factory.mktemp("viewed"), pred("AsDiscreted", argmax=True)
    above = [pred("Activationsd", sigmoid=True), pred("AsDiscreted", threshold=0.5)]
    apart = pred("MapLabelValued", orig_labels=[0, 1, 2, 3], target_labels=[0, *GAPS.values()])
    models = {
        "gaps": (SLOPES, BIASES, ["background", *GAPS], [argmax, apart]),
        "bright": ([0, 1], [0, -50], ["background", "blob"], [argmax]),
        "nested": ([0.1] * 3, [-5, -15, -25], ["whole", "core", "core"], above),
        "difference": ([0, 0, 0.1, -0.1], [0, -5], ["background", "lesion"], [argmax]),
    }
    for name, arguments in models.items():
        bundle = linear_bundle(top / name, *arguments)
        add(str(bundle), top / "models", AddOptions(name, check=False), print)
    with serving(top / "models") as server:
        yield server.grpc_url


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    tool("Orthanc")
    with Orthanc(tmp_path_factory.mktemp("pacs")) as pacs:
        yield pacs


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("gateway")


@pytest.fixture(scope="module")
def url(triton, pacs, home):
    with gateway(triton, home, f"--pacs={pacs.url}/dicom-web", f"--allow-origin={PAGE}/") as url:
        yield url


@pytest.fixture
def slicer(url, tmp_path):
    return lambda user="user-xyz", at=url: plugin().MONAILabelClient(at, str(tmp_path), user)


@pytest.fixture
def saved(tmp_path):
    """A scan's file, in the folder of one of Slicer's sessions."""

    def save(phantom, session=0):
        folder = tmp_path / f"slicer-monai-label2025-01-02_10+11+12.{session:03}"
        return str(save_nifti(phantom, folder / f"tmp{len(list(folder.glob('*')))}.nii.gz"))

    return save


def run(client, model, name, **params):
    """By name, the segments that Slicer makes: its k-th name gets the value k."""
    params = {"result_extension": ".nrrd", "result_dtype": "uint8", **params}
    file, said = client.infer(model, name, params)
    (voxels, affine), values = itk_volume(file), said["label_names"]
    assert voxels.dtype == np.uint8 and not file.endswith(".seg.nrrd")
    names = sorted(values, key=values.get)
    return {name: voxels == k for k, name in enumerate(names, 1)}, affine


def finds(client, name, phantom):
    return np.array_equal(run(client, "bright", name)[0]["blob"], phantom.spleen)


def refusal(call, *arguments, **options):
    """The status, and the one sentence that Slicer shows."""
    with pytest.raises(plugin().MONAILabelClientException) as raised:
        call(*arguments, **options)
    status, text = re.fullmatch(r"Status: (\d+); Response: (.*)", raised.value.msg).groups()
    assert re.fullmatch(r"[A-Z].*; .*\.", text) and ". " not in text and "/tmp" not in text
    return int(status), text


def test_slicers_calls_give_the_mask_of_segment_on_a_turned_scan_with_gaps_in_its_labels(
    slicer, saved, triton, tmp_path
):
    client, scan = slicer(), saved(Phantom(VOXELS, None, TURNED))
    assert not client.auth_enabled()
    info = client.info()
    assert not info.get("config") and not client.train_status(check_if_running=True)
    assert info["models"]["gaps"]["labels"] == {"spleen": 1, "kidney_left": 2, "Läsion <b>": 3}
    assert {*GAPS, "blob", "lesion"} <= set(info["labels"]) and "background" not in info["labels"]
    assert client.upload_image(scan, "2: Abdomen / 5 mm") == {"image": "2: Abdomen / 5 mm"}
    modes = info["models"]["gaps"]["config"]["mode"]
    assert modes[0] == "exact" and len(modes) > 1
    for mode in modes:
        out = tmp_path / f"{mode}.nii.gz"
        command("segment", scan, "-o", out, "--url", triton, "--model=gaps", "--mode", mode)
        mask = np.asarray(nibabel.load(out).dataobj)
        segments, affine = run(client, "gaps", "2: Abdomen / 5 mm", mode=mode)
        assert np.allclose(affine, TURNED) and list(segments) == list(GAPS)
        for number, (name, value) in enumerate(GAPS.items(), 1):
            assert np.array_equal(segments[name], mask == value)
            assert mode != "exact" or np.array_equal(segments[name], number == TRUTH)


def test_a_script_may_send_its_scan_with_the_call_and_ask_for_nifti(slicer, saved):
    file, said = slicer().infer("bright", "", {"result_extension": ".nii.gz"}, file=saved(block()))
    assert np.array_equal(nibabel.load(file).dataobj, block().spleen)
    assert said["report"]["labels"][0]["voxels"] == block().spleen.sum()
    assert json.loads(nibabel.load(file).header.extensions[0].content)["model"] == "bright"


def test_regions_that_overlap_are_offered_one_by_one_and_never_flattened(slicer, saved):
    client = slicer()
    client.upload_image(saved(Phantom(VOXELS, None, AFFINE)), "regions")
    assert "nested:whole, nested:core_2" in refusal(run, client, "nested", "regions")[1]
    for least, (model, name) in enumerate(
        [("whole", "whole"), ("core_2", "core 2"), ("core_3", "core 3")], 1
    ):
        assert client.info()["models"][f"nested:{model}"]["labels"] == {name: 1}
        assert np.array_equal(run(client, f"nested:{model}", "regions")[0][name], least <= TRUTH)


def test_regions_are_kept_only_from_a_file_that_can_hold_their_overlap(
    slicer, saved, triton, home, tmp_path
):
    client, scan = slicer("regions"), saved(Phantom(VOXELS, None, AFFINE))
    client.upload_image(scan, "layered")
    for region in ("whole", "core_2"):
        run(client, f"nested:{region}", "layered")
    info = {"label_info": [{"name": "whole", "idx": 1}, {"name": "core 2", "idx": 2}]}
    flat = saved(Phantom(TRUTH.clip(max=2), None, AFFINE))
    assert ".seg.nrrd" in refusal(client.save_label, "layered", flat, params=info)[1]
    command(
        "segment", scan, "-o", layers := tmp_path / "a.seg.nrrd", "--url", triton, "--model=nested"
    )
    kept = sitk.ReadImage(
        home / "data" / client.save_label("layered", str(layers), params=info)["label"]
    )
    assert np.array_equal(sitk.GetArrayFromImage(kept).T, [least <= TRUTH for least in (1, 2, 3)])
    assert kept.GetMetaData("Segment0_Name") == "whole"


@pytest.mark.parametrize("user", ["two windows", "user-xyz"])
def test_a_label_goes_with_the_scan_that_its_own_window_uploaded(slicer, saved, home, user):
    client = slicer(user)
    client.upload_image(saved(block(1), session=1), user)
    with contextlib.suppress(plugin().MONAILabelClientException):  # with the ID that all have
        client.upload_image(saved(block(2), session=2), user)
    # Slicer crops it, here to one voxel.
    dot = Phantom(
        np.ones((1, 1, 1), np.uint8),
        None,
        AFFINE @ nibabel.affines.from_matvec(np.eye(3), (5, 6, 7)),
    )
    kept = client.save_label(user, saved(dot, session=1))
    assert np.array_equal(nibabel.load(home / "data" / kept["scan"]).dataobj, block(1).voxels)
    assert np.argwhere(itk_volume(home / "data" / kept["label"])[0]).tolist() == [[5, 6, 7]]
    for session in (2, 3):  # the one that was refused, and one that uploaded nothing
        assert refusal(client.save_label, user, saved(dot, session))[0] == 409


@pytest.mark.parametrize("kind", ["Slicer", "scripts"])
def test_two_windows_with_one_id_never_get_each_others_mask(slicer, saved, tmp_path, kind):
    def file(seed, window):
        own = tmp_path / f"{window}/{seed}.nii.gz"
        return saved(block(seed), window) if kind == "Slicer" else str(save_nifti(block(seed), own))

    client, name = slicer(f"anna with {kind}"), "2: Abdomen"
    for seed in (0, 1):  # one window may go on to the next patient
        client.upload_image(first := file(seed, 1), name)
        assert finds(client, name, block(seed))
    sitk.WriteImage(sitk.ReadImage(first), again := Path(file(1, 2)).with_name("saved.nrrd"))
    client.upload_image(str(again), name)  # the same scan, in another window and format
    assert finds(client, name, block(1))
    assert "another name" in refusal(client.upload_image, file(2, 3), name)[1]
    assert refusal(run, client, "bright", name)[0] == 409
    client.upload_image(file(2, 3), "renamed")
    assert finds(client, "renamed", block(2)) and refusal(run, client, "bright", name)[0] == 409


def test_a_shared_name_comes_free_however_often_it_is_tried(slicer, saved, home):
    client, uploads = slicer("patient"), home / "data/uploads"
    others = set(uploads.glob("*.json"))
    client.upload_image(saved(block(0), session=1), "daily")
    (claim,) = set(uploads.glob("*.json")) - others
    for days in (20, 12):
        assert refusal(client.upload_image, saved(block(1), session=2), "daily")[0] == 409
        os.utime(claim, (claim.stat().st_mtime - days * 24 * 3600,) * 2)
    client.upload_image(saved(block(1), session=2), "daily")
    assert finds(client, "daily", block(1))


def test_a_name_that_the_last_release_gave_to_the_later_window_is_refused(slicer, saved, home):
    client, uploads = slicer("upgraded"), home / "data/uploads"
    others = set(uploads.glob("*.json"))
    client.upload_image(saved(block(), session=2), "then")
    (file,) = set(uploads.glob("*.json")) - others
    claim = json.loads(file.read_text())
    claim["sessions"]["slicer-monai-label2025-01-02_10+11+12.001"] = "0" * 64
    file.write_text(json.dumps(claim))
    assert refusal(run, client, "bright", "then")[0] == 409


def test_users_of_one_name_get_their_own_masks_or_are_told_how_to(slicer, saved, home):
    name, (first, second, third) = "../../way_out", map(block, range(3))
    for user, phantom in (("anna", third), ("anna", first), ("ben", second)):
        slicer(user).upload_image(saved(phantom), name)
    assert finds(slicer("anna"), name, first) and finds(slicer("ben"), name, second)
    assert refusal(run, slicer(), "bright", name)[0] == 404
    for phantom in (second, first):  # with the ID that all have, in one session
        slicer().upload_image(saved(phantom, session=1), name)
        assert finds(slicer(), name, phantom)
    slicer().upload_image(saved(first, session=2), name)  # the same scan harms nobody
    assert finds(slicer(), name, first)
    assert "Client/User-ID" in refusal(slicer().upload_image, saved(third, session=1), name)[1]
    assert refusal(run, slicer(), "bright", name)[0] == 409
    assert refusal(slicer().upload_image, saved(first, session=2), name)[0] == 409
    assert finds(slicer("anna"), name, first) and not list(home.parent.rglob("way_out*"))


def test_users_at_two_addresses_stay_apart_whatever_their_ids(url, saved):
    def call(address, method, path, files):
        kind, body = plugin().MONAILabelUtils.encode_multipart_formdata({"params": "{}"}, files)
        connection = http.client.HTTPConnection(url[7:], source_address=(address, 0))
        connection.request(method, path, body, {"Content-Type": kind})
        return json.load(connection.getresponse())

    for number in (2, 3):
        call(
            f"127.0.0.{number}",
            "PUT",
            "/datastore/?image=a",
            {"file": saved(block(number), number)},
        )
    for number in (2, 3):
        said = call(f"127.0.0.{number}", "POST", "/infer/bright?image=a&output=json", {})
        assert said["report"]["labels"][0]["voxels"] == block(number).spleen.sum()


@pytest.fixture
def own_url(triton, tmp_path):
    with gateway(triton, tmp_path / "own") as url:
        yield url


def test_a_submitted_label_is_a_reference_and_none_is_ever_lost(
    slicer, saved, triton, own_url, tmp_path
):
    home = tmp_path / "own"
    client, scan = slicer("anna", own_url), Phantom(VOXELS, None, TURNED)
    client.upload_image(saved(scan), "case 1.nii.gz")
    # Slicer has a segment for every model's labels, and exports them by their order.
    names = ["blob", "kidney_left", "spleen", "Läsion <b>"]
    info = {"label_info": [{"name": name, "idx": 2 + k} for k, name in enumerate(names)]}
    drawn = np.array([0, 3, 2, 4], np.int16)[TRUTH]
    client.save_label("case 1.nii.gz", saved(Phantom(drawn, None, TURNED)), params=info)
    first = (label := home / "data/labels/case_1.seg.nrrd").read_bytes()
    drawn[2] = 0  # a third of the spleen
    kept = client.save_label("case 1.nii.gz", saved(Phantom(drawn, None, TURNED)), params=info)
    assert (kept["label"], kept["scan"]) == ("labels/anna/case_1.seg.nrrd", "scans/case_1.nii.gz")
    assert [file.read_bytes() for file in (home / "data/earlier").iterdir()] == [first]

    other, second = slicer("ben", own_url), label.read_bytes()
    other.upload_image(saved(Phantom(VOXELS[::-1], None, TURNED)), "Case 1")
    run(other, "gaps", "Case 1")  # with no names, the values are those of the last mask
    other.save_label("Case 1", saved(Phantom(TRUTH[::-1], None, TURNED)))
    assert label.read_bytes() == second
    assert "grid" in refusal(other.save_label, "Case 1", saved(Phantom(TRUTH, None, AFFINE)))[1]

    command(
        "segment",
        home / "data/scans",
        "-o",
        out := tmp_path / "out",
        "--url",
        triton,
        "--model=gaps",
    )
    command("evaluate", out, "--reference", home / "data/labels/{case}.seg.nrrd")
    rows = list(csv.DictReader(io.StringIO((out / "evaluation.csv").read_text())))
    dice = [(row["case"] == "case_1", row["label"], float(row["dice"])) for row in rows]
    assert len(dice) == 6 and [row for row in dice if row[2] != 1] == [(True, "spleen", 0.8)]


def test_uploads_have_a_limit_a_quota_and_an_expiry_and_outlive_a_restart(
    slicer, saved, triton, tmp_path
):
    noise = np.random.default_rng(0).integers(-999, 0, (200, 200, 200), np.int16)
    large, fits = (saved(Phantom(noise[:, :, :n], None, AFFINE)) for n in (200, 10))
    limits = ("--max-upload-mb=1", "--quota-gb=0.001", "--model=bright", "--model=brigth")
    with gateway(triton, tmp_path / "g", *limits) as url:
        client = slicer(at=url)
        assert list(client.info()["models"]) == ["bright"]
        assert "--model brigth is no" in (tmp_path / "g/log").read_text()
        assert "limit of 1 MB" in refusal(client.upload_image, large, "a")[1]
        chunks = iter(
            [
                b"--b\r\n",
                b'Content-Disposition: form-data; name="file"; filename="a"\r\n\r\n',
                bytes(2**21),
            ]
        )
        kind = {"Content-Type": "multipart/form-data; boundary=b"}
        assert (
            requests.post(f"{url}/infer?model_name=bright", chunks, headers=kind).status_code == 413
        )
        client.upload_image(fits, "a")
        assert refusal(client.upload_image, fits, "b")[0] == 507
        for name in ("c", "d"):
            client.upload_image(saved(block()), name)
        label = saved(Phantom(block().spleen.astype(np.uint8), None, AFFINE))
        kept = client.save_label("d", label)
    with gateway(triton, tmp_path / "g", *limits) as url:
        assert finds(slicer(at=url), "c", block())
    with gateway(triton, tmp_path / "g", *limits, f"--keep-hours={2 / 3600}") as url:
        client = slicer(at=url)
        wait_until(lambda: not list((tmp_path / "g/data").rglob("scan")), 20)
        assert "load the volume again" in refusal(run, client, "bright", "c")[1]
        for name in ("c", "never uploaded"):
            assert "label was not kept" in refusal(client.save_label, name, label)[1]
        assert client.save_label("d", label) == kept  # its scan came with the first label
        assert {file.name for file in tmp_path.glob("g/data/labels/**/*.nrrd")} == {"d.seg.nrrd"}
        client.upload_image(saved(block()), "c")
        assert client.save_label("c", label)["scan"] == "scans/c.nii.gz"
        client.upload_image(fits, "b")
        assert refusal(client.upload_image, saved(block(1), session=1), "c")[0] == 409


def test_the_next_start_deletes_what_a_kill_left_but_not_what_is_in_use(
    slicer, saved, triton, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path / "tmp"))
    data, scan = tmp_path / "g/data", Path(saved(block()))

    def leave(*files):
        for file in files:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(scan.read_bytes())

    def copies():
        files = filter(Path.is_file, [*temporary.rglob("*"), *data.rglob("*")])
        return [file for file in files if file.read_bytes() == scan.read_bytes()]

    leave(mine := temporary / "monai-triton-notes/volume")
    with ThreadPoolExecutor() as pool, gateway(triton, tmp_path / "g") as url:
        with filelock.FileLock(data / "uploads/.lock"):  # the upload waits for it
            pool.submit(slicer(at=url).upload_image, str(scan), "a")
            (waiting,) = wait_until(lambda: set(copies()) - {mine})
            with scratch(data):  # as a second gateway's start
                assert waiting.exists()
            children = psutil.Process().children()
            (process,) = (p for p in children if p.as_dict(["cwd"])["cwd"] == str(data.parent))
            process.kill()
        assert waiting.exists() and not waiting.is_relative_to(temporary)
    leave(temporary / "monai-triton-a1b2c3d4/volume")  # where 0.2.0 had it
    leave(*(data / part / ".partial-0123" for part in ("scans", "uploads/a.b", "labels/anna")))
    with gateway(triton, tmp_path / "g"):
        assert copies() == [mine]
    assert not list(data.glob(".monai-triton-*"))


def test_a_doubtful_scan_is_refused_on_each_route_until_its_code_is_accepted(
    slicer, url, triton, pacs, tmp_path
):
    image = nibabel.Nifti1Image(block().voxels, None)
    image.header.set_zooms((3, 4, 5))
    nibabel.save(image, file := tmp_path / "unoriented.nii")

    def inverted(dataset, _):
        dataset.PhotometricInterpretation = "MONOCHROME1"

    airless = block().voxels.clip(-100)  # air would show that the values are right
    pacs.hold(series := write_series(airless, AFFINE, tmp_path / "ct", change=inverted))

    def replies(at):
        slicer("doubts", at).upload_image(str(file), "a")
        params = {"params": json.dumps({"client_id": "doubts"})}
        by_name = requests.post(f"{at}/infer/bright?image=a&output=json", params)
        files = {"image_file": file.read_bytes()}
        return (
            by_name,
            requests.post(f"{at}/infer?model_name=bright", files=files),
            as_ohif(at, series),
        )

    codes = ("no_orientation", "no_orientation", "inverted_greys")
    for reply, code in zip(replies(url), codes, strict=True):
        assert reply.status_code == 422 and reply.text.endswith(f"to pass --accept {code}.")
        assert reply.text in requests.get(f"{url}/logs/").text
    assert "left and right" in refusal(run, slicer("doubts"), "bright", "a")[1]
    options = (f"--pacs={pacs.url}/dicom-web", f"--accept={','.join(codes)}")
    with gateway(triton, tmp_path / "g", *options) as lenient:
        by_name, *masks = replies(lenient)
    assert by_name.json()["report"]["accepted"] == ["no_orientation"]
    for mask in masks:
        assert json.loads(re.search(rb"monai_triton:=(.*)", mask.content)[1])["model"] == "bright"
    assert "no_orientation" in command("gateway", "--accept=no_orientaton", status=2).stderr


def test_every_error_is_a_sentence_that_says_what_to_do(slicer, saved, url, tmp_path):
    client, whole = slicer("errors"), Path(saved(block()))
    detached = (
        f"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 4 4 4\nencoding: raw\ndatafile: {whole}\n\n"
    )
    for content in (b"", b"text", detached.encode()):
        (tmp_path / "bad.nrrd").write_bytes(content)
        assert refusal(client.upload_image, str(tmp_path / "bad.nrrd"), "bad")[0] == 415
    (tmp_path / "cut").write_bytes(nibabel.load(whole).to_bytes()[:2000])
    client.upload_image(str(tmp_path / "cut"), "cut")
    client.upload_image(saved(Phantom(block().voxels * np.nan, None, AFFINE)), "nan")
    client.upload_image(str(whole), "ct")
    for model, name, params, said in (
        ("bright", "cut", {}, "truncated"),
        ("bright", "nan", {}, "NaN"),
        ("gone", "ct", {}, "connect again"),
        ("bright", "ct", {"mode": "quick"}, "choose exact"),
        ("bright", "ct", {"result_extension": ".png"}, ".nrrd"),
        ("difference", "ct", {}, "MONAIAuto3DSeg"),
    ):
        text = refusal(run, client, model, name, **params)[1]
        assert said in text and text in requests.get(f"{url}/logs/").text
    assert "only runs automatic" in refusal(client.create_session, str(whole))[1]
    assert requests.post(f"{url}/infer/bright", {"params": "[1"}).status_code == 400
    assert "`image`" in requests.put(f"{url}/datastore/").text
    with gateway(f"grpc://127.0.0.1:{free_port()}", tmp_path / "g") as alone:
        assert "try again in a minute" in refusal(slicer(at=alone).info)[1]


def test_only_the_given_origins_and_this_machines_names_are_let_in(url):
    def ask(method="GET", path="/info/", **headers):
        reply = requests.request(method, url + path, headers=headers)
        return reply.status_code, reply.headers.get("Access-Control-Allow-Origin")

    assert ask(Origin=PAGE) == (200, PAGE) and ask("POST", "/infer/gone", Origin=PAGE) == (
        404,
        PAGE,
    )
    assert ask("OPTIONS", Origin=PAGE, **{"Access-Control-Request-Method": "PUT"}) == (200, PAGE)
    for page in ("http://viewer.example", "null"):
        assert ask(Origin=page) == ask("POST", "/infer/bright", Origin=page) == (403, None)
    assert (ask(Host="other.example")[0], ask(Host="localhost:1")[0]) == (403, 200)
    assert "--allow-origin takes" in command("gateway", "--allow-origin=*", status=2).stderr


def test_other_calls_are_answered_while_a_slow_scan_runs(server, slicer, saved, tmp_path):
    def add_another(models):
        add(str(bright_bundle(tmp_path / "other")), models, AddOptions("other", check=False), print)

    with (
        Second(server, tmp_path / "second", add_another) as second,
        gateway(second.grpc_url, tmp_path / "g") as url,
        ThreadPoolExecutor() as pool,
    ):
        client = slicer(at=url)
        client.upload_image(saved(block(1)), "slow")
        with second.holding():
            running = pool.submit(run, slicer(at=url), "bright", "slow")
            second.wait_until_held()
            client.upload_image(saved(block()), "quick")
            assert np.array_equal(run(client, "other", "quick")[0]["spleen"], block().spleen)
            assert client.info() and not running.done()
        assert np.array_equal(running.result()[0]["spleen"], block(1).spleen)


def test_a_scan_that_runs_when_the_gateway_stops_ends_with_a_sentence(
    server, slicer, saved, tmp_path
):
    with ThreadPoolExecutor() as pool, gateway(server.grpc_url, tmp_path / "g") as url:
        client, calls = slicer(at=url), server.network_calls()
        assert "DEMO" in client.info()["models"]["spleen_seg"]["description"]
        client.upload_image(saved(make_phantom(0, (200, 200, 100))), "slow")
        running = pool.submit(refusal, run, client, "spleen_seg", "slow")
        wait_until(lambda: server.network_calls() > calls)
    assert running.result()[0] == 503


def as_ohif(url, files, model="bright"):
    query = {"image": pydicom.dcmread(files[0]).SeriesInstanceUID, "output": "image"}
    form = {"params": (None, json.dumps(OHIF | {"restore_label_idx": False}))}
    return requests.post(f"{url}/infer/{model}", params=query, files=form)


@pytest.mark.parametrize("pose", POSES)
def test_ohif_gets_raw_bytes_in_the_order_of_its_images(url, pacs, pose, tmp_path):
    voxels = np.full((31, 27, 21), -60, np.int16)
    voxels[3:12, 4:18, 2:8] = 160  # off the middle of each axis
    pacs.hold(files := write_series(voxels, posed(pose, voxels.shape).affine, tmp_path))
    images = [pydicom.dcmread(file) for file in files]
    normal = np.cross(*np.reshape(images[0].ImageOrientationPatient, (2, 3)))
    images.sort(key=lambda image: normal @ np.array(image.ImagePositionPatient, float))
    wanted = np.stack([image.pixel_array > 1074 for image in images])
    header, _, content = as_ohif(url, files).content.partition(b"\n\n")
    assert b"encoding: raw" in header and b"type: unsigned char" in header
    wrong = np.frombuffer(content, np.uint8).reshape(wanted.shape) != wanted
    assert wrong.sum() <= (0.15 if pose == "tilted" else 0) * wanted.sum()  # it is resampled twice


def test_a_series_on_which_ohif_would_misplace_the_mask_is_refused(url, pacs, tmp_path):
    def with_scout(dataset, k):
        dataset.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL" if k else "LOCALIZER"]

    phases = sorted(two_phases(tmp_path / "a", 0, "shuffled", "AcquisitionNumber").iterdir())
    scouted = write_series(block().voxels, AFFINE, tmp_path / "b", change=with_scout)
    assert as_ohif(url, phases).status_code == 404
    pacs.hold([*phases, *scouted])
    assert "several volumes; choose another series" in as_ohif(url, phases).text
    assert "would misplace the mask" in as_ohif(url, scouted).text


def test_auto3dsegs_calls_keep_the_gaps_and_take_several_channels(url, saved, tmp_path):
    def infer(model, *volumes):
        files = {}
        for part, voxels in zip(("image_file", "image_file_2"), volumes, strict=False):
            image = sitk.ReadImage(saved(Phantom(voxels, None, TURNED)))
            sitk.WriteImage(image, tmp_path / "input.nrrd", useCompression=False)
            files[part] = (tmp_path / "input.nrrd").read_bytes()
        reply = requests.post(f"{url}/infer?model_name={model}", files=files)
        (tmp_path / "output.nrrd").write_bytes(reply.content)
        return itk_volume(tmp_path / "output.nrrd") if reply.ok else reply.status_code

    models = {model["id"]: model for model in requests.get(f"{url}/models").json()}
    assert requests.get(f"{url}/modelinfo?id=gaps").json() == models["gaps"]
    assert "monai-triton" in requests.get(f"{url}/monaiinfo").json()
    assert len(models["difference"]["inputs"]) == 2 and "<b>" not in models["gaps"]["details"]
    table = list(csv.reader(io.StringIO(requests.get(f"{url}/labelDescriptions?id=gaps").text)))
    assert {len(row) for row in table} == {17}
    assert {row[1]: int(row[0]) for row in table[1:]} == GAPS
    kidney = dict(zip(table[0], table[2], strict=True))
    assert kidney["SegmentedPropertyTypeCodeSequence.CodeValue"] == "64033007"
    assert kidney["SegmentedPropertyTypeModifierCodeSequence.CodeMeaning"] == "Left"
    for model in ("gaps", "gaps@focused"):
        mask, affine = infer(model, VOXELS)
        assert np.array_equal(mask, np.array([0, *GAPS.values()])[TRUTH])
        assert np.allclose(affine, TURNED)
    assert np.array_equal(infer("difference", VOXELS, VOXELS // 2)[0], TRUTH > 1)
    assert infer("difference", VOXELS) == infer("difference", VOXELS, VOXELS[1:]) == 422
