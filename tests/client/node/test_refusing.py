"""What the node does not take or does not send, and who may read what it has."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import pydicom
import pytest

from benchmarks.serve import wait_until
from monai_triton.formats.dicom.source import SourceSeries
from monai_triton.formats.dicom.writing.derivation import NodeRun, describe
from monai_triton_server.demo.phantom import Phantom
from tests.client.node.conftest import is_mask_of, reaches, read, send
from tests.support.cohort import AFFINE, block, command, volume_ml


@pytest.fixture(scope="module")
def node(new_node):
    with new_node("--format=dicom-sr", "--format=rtstruct", "--max-image-mb=3") as node:
        yield node


def kinds(pacs, files):
    return [read(got).Modality for got in pacs.of(files)]


def test_a_refused_series_sends_nothing_until_its_code_is_accepted(node, pacs, series):
    send(node, files := series(SliceThickness=2, SpacingBetweenSlices=2))
    line = reaches(node, files, "failed", code="spacing_conflict")
    said = command("spool", node.spool, line["id"]).stdout
    assert "spacing_conflict: slices of 2 mm lie 5 mm apart" in said
    assert "--accept spacing_conflict" in said and not pacs.of(files)
    command("spool", node.spool, line["id"], "--accept=spacing_conflict")
    assert reaches(node, files, "delivered")["warnings"] == ["spacing_conflict"]
    assert is_mask_of(pacs.of(files)[0], block())
    assert all("doubtful" in read(got).SeriesDescription for got in pacs.of(files))


def test_an_empty_mask_sends_nothing(node, pacs, series):
    voxels = block().voxels.clip(max=0)
    send(node, files := series(Phantom(voxels, None, AFFINE)))
    assert "found nothing" in reaches(node, files, "passed_over")["cause"] and not pacs.of(files)


def test_an_sr_follows_its_seg_and_each_result_names_its_series(node, pacs, series, monkeypatch):
    monkeypatch.setattr(pacs, "status", lambda dataset: 0xA700 * (dataset.Modality == "SEG"))
    send(node, files := series(SeriesNumber=7, SeriesDescription="Venous"))
    cause = f"{pacs.address} refused the SEG with status 0xa700 (Refused: Out of Resources)"
    reaches(node, files, "sending", cause=cause)
    monkeypatch.undo()
    reaches(node, files, "delivered")
    assert kinds(pacs, files) == ["RTSTRUCT", "SEG", "SR"]
    named = "Research only: bright, series 7 Venous"
    descriptions = [read(got).SeriesDescription for got in pacs.of(files)]
    assert descriptions == [named, named, f"spleen {volume_ml(block()):.1f} ml; {named}"]


@pytest.mark.parametrize(
    ("model", "series", "expected"),
    [
        ("m", ("2", 0, "CT of MÜLLER"), "Research only: m, series 2"),
        ("m", ("2", 0, "ctmueller"), "Research only: m, series 2"),
        ("m", ("2", 3, "secret123 again"), "Research only: m, series 2 vol 3"),
        ("m", ("", 0, "Venous"), "Research only: m, series ..456789 Venous"),
        ("m" * 60, ("12", 0, "Venous"), f"Research only: {'m' * 38}, series 12"),
        ("m", ("2", 0, "é" * 64), f"Research only: m, series 2 {'é' * 18}"),
    ],
)
def test_a_description_always_has_its_series_and_never_its_patient(model, series, expected):
    image = pydicom.Dataset()
    image.update({"PatientName": "Müller^Jane", "PatientID": "SECRET123"})
    image.SeriesInstanceUID = "1.2.3456789"
    run = NodeRun.of(1, SourceSeries.of(image), *series)
    assert describe({"model": model, "warnings": []}, run) == expected


def test_an_image_that_is_too_large_is_refused_without_being_kept_in_memory(node, pacs, series):
    def peak_kb():
        status = Path(f"/proc/{node.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0])

    files = series()
    images = [pydicom.dcmread(file) for file in files]
    images[3].DataSetTrailingPadding, images[5].DataSetTrailingPadding = (
        bytes(10**8),
        bytes(2 * 10**6),
    )
    before = peak_kb()
    assert send(node, images) == {0, 0xA700} and peak_kb() - before < 50_000
    line = reaches(node, files, "failed", images=19)
    assert "--max-image-mb" in line["cause"] and node.count("larger than 3 MB") == 1
    send(node, files[3:4])
    reaches(node, files, "delivered")
    assert is_mask_of(pacs.of(files)[0], block())


def test_no_other_account_can_read_the_spool(node, series):
    send(node, files := series())
    reaches(node, files, "delivered")
    paths = [node.spool, *node.spool.rglob("*")]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []
    if os.geteuid() == 0:  # from within, since pytest's own folders would keep it out
        os.chmod(node.spool, 0o755)
        names = [str(path.relative_to(node.spool)) for path in paths if path.is_file()]
        as_nobody = {"cwd": node.spool, "user": 65534, "group": 65534, "extra_groups": []}
        said = subprocess.run(["cat", *names], capture_output=True, check=False, **as_nobody)
        assert not said.stdout and said.stderr.count(b"Permission denied") == len(names) > 20


@pytest.mark.ci
def test_a_model_of_no_modality_needs_a_rule_that_names_its_series(new_node, pacs, series):
    ct, mr = series(), series(Modality="MR")
    with new_node("--series=thinnest", rule=()) as node:
        send(node, [*ct, *mr])
        wait_until(lambda: "needs --series" in reaches(node, ct, "waiting")["cause"])
        node.kill()
        node.start("--series=modality=MR")
        reaches(node, mr, "delivered")
        reaches(node, ct, "passed_over")
    assert not pacs.of(ct)


@pytest.mark.parametrize(
    ("options", "callers"),
    [
        (["--host=0.0.0.0"], None),
        (["--host=0.0.0.0", "--allow-caller=CT1"], ("CT1",)),
        (["--host=0.0.0.0", "--allow-caller=*"], ()),
        ([], ()),
    ],
)
def test_off_loopback_it_must_be_told_who_may_send(options, callers, tmp_path):
    call = ("receive", "--spool", tmp_path, "--send-to=A@127.0.0.1:1", *options)
    with mock.patch("monai_triton.node.service.serve") as serve:
        said = command(*call, status=2 if callers is None else 0)
    assert [own.args[1].callers for own in serve.call_args_list] == [callers] * (
        callers is not None
    )
    assert ("--allow-caller" in said.stderr) == (callers is None)
