"""`catalogue`, and what `add` says of a name that is nearly right."""

import json
import sys

import pytest
from typer.testing import CliRunner

from monai_triton import MonaiTritonError
from monai_triton_server.cli import app
from monai_triton_server.sources import find_source
from tests.support import run


def found(*words):
    lines = CliRunner().invoke(app, ["catalogue", "--json", *words]).stdout.splitlines()
    return {entry["name"]: entry for entry in map(json.loads, lines)}


def test_all_that_it_lists_can_be_added_by_that_name(tmp_path):
    entries = found()
    assert all(find_source(name, tmp_path).name == name for name in entries)
    facts = {name: (e["modality"], e["weights"], e["licence"]) for name, e in entries.items()}
    assert facts["liver_segments"] == facts["spleen_ct_segmentation"]
    assert facts["liver_segments"] == ("CT", "downloaded", "Apache-2.0")
    assert facts["brain_aneurysm"] == ("MR", "downloaded", "CC-BY-NC-4.0")
    assert facts["total_v3_3mm"][2] == "not stated yet" and facts["demo"][1] == "included"
    assert facts["tissue_types"][1] == facts["lv_segmentation"][1] == "your own"


@pytest.mark.parametrize(
    "words", [["portal"], ["Portal vein"], ["PORTAL", "veins"], ["portal_vein"]]
)
def test_it_finds_the_models_that_have_a_structure(words):
    entries = found(*words)
    assert {"total", "total_mr"} < entries.keys() and all("total" in name for name in entries)
    assert entries["total"]["matching"] == ["portal_vein_and_splenic_vein"]


def test_it_finds_recipes_parts_of_words_and_a_models_own_labels():
    assert found("spleen")["spleen_ct_segmentation"]["matching"] == ["spleen"]
    assert "nasopharynx" in found("pharynx")["head_glands_cavities"]["matching"]
    assert found("left kidney")["total"]["matching"] == ["kidney_left", "kidney_cyst_left"]
    assert not any(entry["matching"] for entry in found("CT").values()) and "body" in found("CT")
    assert len(found("teeth")["teeth"]["matching"]) == 77
    assert not found("(wing")


def test_it_needs_no_torch():
    code = (
        "import sys; sys.modules['torch'] = None; from monai_triton_server.cli import main; main()"
    )
    lines = run(sys.executable, "-c", code, "catalogue", "myocardium").stdout.splitlines()
    assert lines[1].startswith("heartchambers_highres  CT") and lines[2:] == [
        "    heart_myocardium"
    ]


@pytest.mark.parametrize("name", ["liver_segmnts", "Liver_Segments", "liver-segments"])
def test_add_suggests_the_nearest_name(name, tmp_path, monkeypatch):
    def not_in_the_zoo(*arguments, **options):
        raise OSError

    monkeypatch.setattr("huggingface_hub.snapshot_download", not_in_the_zoo)
    with pytest.raises(MonaiTritonError, match="did you mean liver_segments or"):
        find_source(name, tmp_path)
