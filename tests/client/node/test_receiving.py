"""What the node takes, what it makes of it, and what it leaves."""

import io
import socket
import time

import numpy as np
import pydicom
import pytest
from pydicom import uid

from benchmarks.peers import Orthanc, program, storescu
from benchmarks.serve import wait_until
from monai_triton_server.demo.phantom import Phantom
from tests.client.formats.test_volumes import two_phases
from tests.client.node.conftest import header, is_mask_of, listed, reaches, read, send
from tests.support import left_flank, run, tool
from tests.support.cohort import AFFINE, block, command, study, volume_ml
from tests.support.dicom import assert_valid, posed, sr_volumes


def test_a_series_gives_one_seg_however_often_and_in_whichever_syntax_it_comes(node, pacs, series):
    files = series(phantom := posed("coronal", (30, 28, 20)))
    assert send(node, files[::-1]) == {0}
    line = reaches(node, files, "delivered")
    assert (line["images"], line["sender"], line["run"]) == (20, "SCANNER", 1)
    assert send(node, files) == {0} and listed(node, line["id"]) == [line]
    packed = [pydicom.dcmread(file) for file in files]
    for dataset in packed:
        dataset.compress(uid.RLELossless, generate_instance_uid=False)
    assert send(node, packed) == {0}
    reaches(node, files, "delivered")
    (seg,) = pacs.of(files)
    assert is_mask_of(seg, phantom) and node.count(f"{line['id']}: the result is that of run 1")


@pytest.mark.parametrize("status", [0x0107, 0xB123])
def test_a_pacs_that_stores_with_a_warning_is_not_sent_it_again(
    node, pacs, series, monkeypatch, status
):
    monkeypatch.setattr(pacs, "status", lambda _: status)
    send(node, files := series(block(slices=9)))
    assert reaches(node, files, "delivered")["cause"] == ""


def test_a_late_slice_gives_a_result_that_is_told_apart_and_our_own_start_nothing(
    node, pacs, series, tmp_path
):
    files = series()
    send(node, files[:-1])
    reaches(node, files, "delivered")
    send(node, files[-1:])
    reaches(node, files, "delivered", run=2)
    old, new = map(read, got := pacs.of(files))
    assert old.NumberOfFrames == 19 and is_mask_of(got[1], block())
    assert [(seg.SeriesNumber, seg.SeriesDescription) for seg in (old, new)] == [
        (9001, "Research only: bright, series 2 Abdomen"),
        (9011, "Research only, run 2: bright, series 2 Abdomen"),
    ]
    assert old.SeriesInstanceUID != new.SeriesInstanceUID
    (tmp_path / "seg").write_bytes(got[1])
    assert send(node, [tmp_path / "seg"]) == {0}
    reaches(node, [tmp_path / "seg"], "passed_over")
    assert pacs.of(files) == got


def test_a_corrected_image_takes_the_place_of_the_first(node, pacs, series):
    files, voxels = series(), block().voxels
    send(node, files)
    reaches(node, files, "delivered")
    corrected, voxels[15:18, 15:18, 8] = pydicom.dcmread(files[8]), 200
    corrected.PixelData = (voxels[:, :, 8].T + 1024).astype(np.int16).tobytes()
    send(node, [corrected])
    reaches(node, files, "delivered", run=2, images=20)
    assert is_mask_of(pacs.of(files)[1], Phantom(voxels, voxels > 50, AFFINE))


def test_a_renumbered_series_replaces_itself_and_a_corrected_patient_gets_other_uids(
    node, pacs, series
):
    images = [pydicom.dcmread(file) for file in (series())]
    files = [image.filename for image in images]
    send(node, images)
    reaches(node, files, "delivered")
    for image in images:
        image.InstanceNumber += 100
    send(node, images)
    reaches(node, files, "delivered", images=20, run=1)
    for image in images:
        image.PatientID = "REAL42"
    send(node, images)
    first, second = map(read, wait_until(lambda: len(got := pacs.of(files)) == 2 and got))
    assert second.PatientID == "REAL42" and first.SOPInstanceUID != second.SOPInstanceUID


def test_a_bad_series_is_set_aside_blocks_no_other_and_is_mended_by_its_slice(node, pacs, series):
    holed, good = series(), series(block(1))
    send(node, [*holed[:9], *holed[10:], *good])
    reaches(node, good, "delivered")
    line = reaches(node, holed, "failed")
    assert line["cause"].startswith("slices are missing (a gap) between") and not pacs.of(holed)
    said = command("spool", node.spool, "--retry")
    assert "1 series will be run again" in said.stderr and "1 waiting" in said.stderr
    wait_until(lambda: node.count(rf"{line['id']}: set aside \(slice_positions\)") == 2)
    assert reaches(node, holed, "failed")["cause"] in command("spool", node.spool).stdout
    send(node, holed[9:10])
    reaches(node, holed, "delivered", cause="")
    assert is_mask_of(*pacs.of(holed), block())


def test_a_uid_is_never_a_path_and_two_patients_who_share_uids_stay_apart(node, pacs, series):
    shared = {"StudyInstanceUID": uid.generate_uid(), "SeriesInstanceUID": "../../../way_out"}

    def named(dataset, k):
        dataset.SOPInstanceUID = f"../../../../way_out{k}"

    first, second = (series(block(n), PatientID=f"P{n}", change=named, **shared) for n in (1, 2))
    assert send(node, [f for pair in zip(first, second, strict=True) for f in pair]) == {0}
    reaches(node, first, "delivered")
    ids = [line["id"] for line in listed(node, "../../../way_out")]
    for id in ids:
        reaches(node, first, "delivered", id=id)
    results = {read(seg).PatientID: seg for seg in pacs.of(first)}
    assert is_mask_of(results["P1"], block(1)) and is_mask_of(results["P2"], block(2))
    assert not list(node.spool.parent.parent.rglob("*way_out*"))
    assert (node.spool / "series").stat().st_mode & 0o077 == 0


def test_what_is_no_image_of_a_series_is_refused_and_noise_harms_nothing(node, series):
    for noise in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\x01\x00\xff\xff\xff\xff") * 30:
        with socket.create_connection(("127.0.0.1", node.port)) as connection:
            connection.sendall(noise)
        time.sleep(0.01)
    assert send(node, series(SeriesInstanceUID="")[:1]) == {0xA900}
    files = series()
    cut = pydicom.dcmread(files[3])
    cut.PixelData = cut.PixelData[:100]
    assert send(node, [*files[:3], cut, *files[4:]]) == {0}
    assert "truncated" in reaches(node, files, "failed")["cause"]


@pytest.mark.ci
@pytest.mark.parametrize(
    ("converter", "option"),
    [
        ("dcmconv +ti", "-xi"),
        ("dcmconv +tb", "-xb"),
        ("dcmconv +td", "-xd"),
        ("dcmcjpls +el", "-xt"),  # for all the packed ones, which the node stores as they come
    ],
)
def test_dcmtk_sends_in_each_syntax(node, pacs, series, converter, option):
    files, (name, *flags) = series(phantom := block(slices=9)), converter.split()
    for file in files:
        run(tool(name), *flags, file, file)
    run(program("echoscu"), "127.0.0.1", node.port)
    assert storescu(node.port, files, option, "--required") == files
    stored = node.spool / "series" / reaches(node, files, "delivered")["id"] / "images"
    syntax = header(list(stored.iterdir())).file_meta.TransferSyntaxUID
    assert syntax == header(files).file_meta.TransferSyntaxUID != uid.ExplicitVRLittleEndian
    assert is_mask_of(*pacs.of(files), phantom)


@pytest.mark.ci
def test_each_volume_of_a_series_gets_its_result(node, pacs, tmp_path):
    two_phases(tmp_path / "ct", 0, "shuffled", "AcquisitionNumber")
    send(node, files := sorted((tmp_path / "ct").iterdir()))
    reaches(node, files, "delivered")
    first, second = map(read, pacs.of(files))
    assert first.SeriesInstanceUID != second.SeriesInstanceUID
    assert "series 2 vol 1" in first.SeriesDescription and "vol 2" in second.SeriesDescription
    assert first.NumberOfFrames + second.NumberOfFrames == len(files)


@pytest.mark.ci
def test_the_card_and_the_rules_choose_within_a_study(new_node, pacs, series, tmp_path):
    study(tmp_path, left_flank(shape=(62, 56, 20), spacing_mm=(2.25, 2.5, 8.0)))
    thin, thick, scout = (sorted((tmp_path / n).iterdir()) for n in ("thin", "thick", "scout"))
    mr = series(block(slices=30), Modality="MR", StudyInstanceUID=header(thin).StudyInstanceUID)
    holed = series(
        block(slices=30),
        keep=[*range(9), *range(10, 30)],
        StudyInstanceUID=header(thin).StudyInstanceUID,
    )
    options = ("--model=spleen_seg", "--series=most-slices", "--allow-caller=SCANNER")
    with new_node(*options, rule=()) as node:
        assert send(node, thin, "STRANGER") is None and not listed(node)
        for files in (thick, *[scout, mr] * 6, holed, thin):  # for longer than the quiet time
            send(node, files)
        assert "demo_weights" in reaches(node, thin, "delivered")["warnings"]
        causes = [reaches(node, files, "passed_over")["cause"] for files in (thick, scout, mr)]
        reaches(node, holed, "failed")
        assert node.count("rejected a call from STRANGER") == 1
        command("spool", node.spool, header(mr).SeriesInstanceUID, "--accept=wrong_modality")
        wait_until(lambda: reaches(node, mr, "passed_over")["warnings"])  # it has no spleen
    assert causes == [
        "not chosen by --series",
        "it holds no volume, only a localizer (scout view)",
        "the scan's modality is MR, but the model is for CT",
    ]
    assert [read(seg).NumberOfFrames for seg in pacs.of(thin)] == [20]


@pytest.mark.ci
def test_orthanc_gets_a_valid_seg_rtstruct_and_sr(new_node, series, tmp_path):
    tool("Orthanc")
    files, formats = series(), ("--format=rtstruct", "--format=dicom-sr", "--labels=spleen")
    with Orthanc(tmp_path / "pacs") as pacs, new_node(*formats, send_to=pacs.address) as node:
        send(node, files)
        reaches(node, files, "delivered")
        got = pacs.files(header(files).StudyInstanceUID)
    for name, content in zip(("seg", "rtstruct", "sr"), got, strict=True):
        (tmp_path / name).write_bytes(content)
    assert_valid(tmp_path / "seg", block().spleen, AFFINE)
    assert_valid(tmp_path / "rtstruct")
    assert sr_volumes(tmp_path / "sr", io.BytesIO(got[0])) == {"spleen": volume_ml(block())}


@pytest.mark.ci
def test_storescu_sends_the_real_series_and_orthanc_gets_one_valid_seg_of_every_slice(
    new_node, data, tmp_path
):
    tool("Orthanc")
    files = sorted((data / "data/dicom/abdomen_512x512x109").iterdir())
    with Orthanc(tmp_path / "pacs") as pacs, new_node(send_to=pacs.address) as node:
        assert storescu(node.port, files) == files
        reaches(node, files, "delivered", images=109)
        (content,) = pacs.files(header(files).StudyInstanceUID)
    (tmp_path / "seg").write_bytes(content)
    assert_valid(tmp_path / "seg")
    seg = read(content)
    sources = (
        f.DerivationImageSequence[0].SourceImageSequence[0]
        for f in seg.PerFrameFunctionalGroupsSequence
    )
    images = {dataset.SOPInstanceUID: dataset for dataset in map(pydicom.dcmread, files)}
    for source, frame in zip(sources, seg.pixel_array, strict=True):
        image = images.pop(source.ReferencedSOPInstanceUID)
        assert np.array_equal(frame, pydicom.pixels.apply_rescale(image.pixel_array, image) > 50)
    assert not images


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--send-to=pacs:104", "AET@HOST:PORT"),
        ("--send-to=PACS@pacs:70000", "AET@HOST:PORT"),
        ("--ae-title=A_TITLE_THAT_IS_TOO_LONG", "1 to 16"),
        ("--quiet-seconds=nan", "0 or more"),
        ("--accept=interupted", "did you mean interrupted?"),
        ("--no-seg", "needs --format rtstruct"),
        ("--series=widest", "a series rule is"),
    ],
)
def test_a_wrong_option_is_named(option, said, tmp_path):
    call = ("receive", "--spool", tmp_path / "spool", "--send-to=A@127.0.0.1:1", option)
    assert said in command(*call, status=2).stderr and not (tmp_path / "spool").exists()


def test_a_spool_is_one_nodes_and_no_other_folder_is_taken_for_one(node, tmp_path):
    call = ("receive", "--port=0", "--send-to=A@127.0.0.1:1", "--spool")
    assert "another node is using" in command(*call, node.spool, status=1).stderr
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch/mine").write_text("kept")
    assert "is no spool" in command(*call, tmp_path, status=1).stderr
    assert (tmp_path / "scratch/mine").exists()
    (tmp_path / "spool.json").write_text('{"format_version": 4}')
    assert "newer release" in command("spool", tmp_path, status=1).stderr
    assert "has no series 1.2" in command("spool", node.spool, "1.2", status=1).stderr
