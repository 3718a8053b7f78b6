"""`monai-triton`: its options, its wrong calls and --dry-run."""

import json
import re
import shutil
import sys

import pytest

from monai_triton.finding.manifest.lists import read_list
from tests.support import free_port, run
from tests.support.cohort import AFFINE, block, command, rows, study


@pytest.mark.parametrize(
    "arguments",
    [
        ["a.nii", "-o", "out", "--mode", "quick"],
        ["a.nii"],
        ["-o", "out"],
        ["a.nii", "b.nii", "-o", "out.nii.gz"],
        ["a.nii", "-o", "out.nii.gz", "--format", "nrrd"],
        ["a.nii", "-o", "out", "--series", "best"],
        ["a.nii", "-o", "out", "--url", "localhost:8001"],
        [".", "-o", "."],
        ["a.nii", "-o", "mask.mha"],
        ["a.nii", "-o", "out", "--exclude", ""],
    ],
)
def test_a_wrong_call_ends_with_status_2(bright, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    assert bright(*arguments, status=2).stdout == ""
    assert not list(tmp_path.iterdir())


def test_no_server_is_one_line(tmp_path):
    said = run(
        "monai-triton",
        "segment",
        "a.nii",
        "-o",
        tmp_path,
        "--url",
        f"grpc://127.0.0.1:{free_port()}",
        status=1,
    )
    assert re.fullmatch(r"error: no server answers at .*\n", said.stderr)


def test_help_imports_nothing_heavy():
    heavy = ("numpy", "pydantic", "grpc", "torch", "rich")
    code = f"import sys, monai_triton.cli; print([m for m in {heavy} if m in sys.modules])"
    assert run(sys.executable, "-c", code).stdout == "[]\n"


def test_series_are_chosen_by_rule_and_never_guessed(bright, tmp_path):
    study(tmp_path / "pacs/one", block(affine=AFFINE * (1, 1, 0.8, 1)))

    def taken(*rules, status=0):
        said = command(
            "segment",
            tmp_path / "pacs",
            "--dry-run",
            *(f"--series={r}" for r in rules),
            status=status,
        )
        return re.findall(r"^take .*/(\w+): ", said.stdout, re.M) or said.stderr

    assert "2 series to choose from" in taken(status=1)
    assert taken("all") == ["thick", "thin"]
    assert (
        taken("most-slices")
        == taken("description=PORTAL")
        == taken("modality=ct", "thinnest")
        == ["thin"]
    )
    assert (
        taken("thickness>=5")
        == taken(re.search(r"12 mm, ([\d.]+)", taken(status=1))[1])
        == ["thick"]
    )
    assert "no series matches" in taken("description=arterial", status=1)
    bright(tmp_path / "pacs", "-o", tmp_path / "out", status=1)
    bright(tmp_path / "pacs", "-o", tmp_path / "out", "--series", "most-slices")
    (row,) = rows(tmp_path / "out")
    assert (row["series_description"], row["error"]) == ("Portal venous", "")


def test_copies_of_a_study_with_the_same_uids_stay_separate_scans(tmp_path):
    study(tmp_path / "one", block())
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    said = command("segment", tmp_path, "--dry-run", "--series", "most-slices", "--json")
    assert [json.loads(line)["source"] for line in said.stdout.splitlines()] == [
        f"{tmp_path}/{n}/thin" for n in ("one", "two")
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_list_files_as_people_save_them(tmp_path, encoding):
    text = '# scans\r\n\r\n"é x.nii" \r\n/data/t1.nii\t/data/t2.nii\r\n'
    (tmp_path / "list.txt").write_bytes(text.encode(encoding))
    assert read_list(tmp_path / "list.txt") == [
        [f"{tmp_path}/é x.nii"],
        ["/data/t1.nii", "/data/t2.nii"],
    ]
