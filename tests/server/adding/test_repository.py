"""Downloading, exporting and storing."""

import functools
import hashlib
import http.server
import json
import re
import shutil
import threading
import zipfile
from pathlib import Path

import pytest
import torch

from monai_triton import MonaiTritonError
from monai_triton_server.adding.add import Options, add, add_spleen
from monai_triton_server.repository import files, layout
from monai_triton_server.repository.configs import Serving
from monai_triton_server.sources import find_source, recipes
from monai_triton_server.sources.downloads import Download, fetch
from tests.support import DEMO_BUNDLE, ROOT, run

WEIGHTS = DEMO_BUNDLE / "models/model.pt"
UNCHECKED = Options(check=False)


def test_the_checked_in_models_are_what_add_writes_but_claim_no_weights(demo_repository, export):
    named = rf"\"demo\", \"sha256\": \"{export.weights.sha256}\""
    for name in (
        "spleen_seg/config.pbtxt",
        "spleen_seg/1/model.py",
        "spleen_seg/1/pipeline.json",
        "segmentation_3d/config.pbtxt",
    ):
        written = (demo_repository / name).read_text()
        assert (named in written) == (name == "spleen_seg/config.pbtxt")
        anonymous = written.replace(named, r"\"unknown\", \"sha256\": null")
        assert (ROOT / "models" / name).read_text() == anonymous, name


def described(source, tmp_path):
    bundle = find_source(str(source), tmp_path)
    spec, _ = bundle.describe("segmentation_3d", keep_largest=True, axis_order=None, say=print)
    return spec, bundle.resolved("network_def")


def test_the_published_recipe_has_the_checked_in_pipeline(spec, tmp_path):
    assert described("spleen_ct_segmentation", tmp_path)[0] == spec


def test_the_published_recipe_is_the_model_zoos_bundle(spec, data, tmp_path):
    theirs = described(data / "bundles/spleen_standin", tmp_path)
    assert theirs == described("spleen_ct_segmentation", tmp_path)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The demo bundle without its weights, which a local web server has. Gives a function to list URLs."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (site := tmp_path / "site").mkdir()
    shutil.copy(WEIGHTS, site / "good.pt")
    (site / "cut.pt").write_bytes(WEIGHTS.read_bytes()[:1000])
    shutil.copytree(DEMO_BUNDLE / "configs", tmp_path / "bundle/configs")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{web.server_port}")

        def bundle(*names):
            file = tmp_path / "bundle/configs/metadata.json"
            urls = [f"http://127.0.0.1:{web.server_port}/{name}" for name in names]
            download = {
                "urls": urls,
                "checksum": f"md5:{hashlib.md5(WEIGHTS.read_bytes()).hexdigest()}",
            }
            file.write_text(
                json.dumps(json.loads(file.read_text()) | {"monai_triton": {"download": download}})
            )
            return str(tmp_path / "bundle")

        yield bundle
        web.shutdown()


def test_a_download_falls_back_is_checked_and_is_cached(published, tmp_path):
    add(published("absent.pt", "cut.pt", "good.pt"), tmp_path / "models", UNCHECKED, print)
    record = json.loads((tmp_path / "models/bundle/1/export.json").read_text())
    assert record["weights"]["sha256"] == hashlib.sha256(WEIGHTS.read_bytes()).hexdigest()
    said = []
    add(published("absent.pt"), tmp_path / "models", UNCHECKED, said.append)
    assert "version 1 is up to date" in said[-1]


def test_each_host_is_held_to_its_own_checksum(published, tmp_path):
    file = Path(published("good.pt")) / "configs/metadata.json"
    download = json.loads(file.read_text())["monai_triton"]["download"]
    own = {download["urls"][0]: f"sha256:{hashlib.sha256(WEIGHTS.read_bytes()).hexdigest()}"}
    fetched = fetch(Download(**download | {"checksum": "md5:0", "checksums": own}), tmp_path)
    assert fetched.read_bytes() == WEIGHTS.read_bytes()


def test_no_recipe_follows_a_branch_or_a_short_commit():
    downloads = [find_source(name, None).recipe.download for name in recipes.NAMES]
    urls = "\n".join(url for download in downloads if download for url in download.urls)
    revisions = re.findall(r"/resolve/([^/]+)/", urls)
    assert revisions and all(re.fullmatch(r"[0-9a-f]{40}|\d+\.\d+\.\d+", r) for r in revisions)
    assert all(set(d.checksums) <= set(d.urls) for d in downloads if d)


def test_a_failed_download_says_what_to_do_and_leaves_nothing(published, tmp_path):
    with pytest.raises(
        MonaiTritonError, match=r"(?s)404.*MD5 hash .* does not match.*--weights FILE"
    ):
        add(published("absent.pt", "cut.pt"), tmp_path / "models", UNCHECKED, print)
    assert not (tmp_path / "models").exists()
    assert not [f for f in (tmp_path / "cache").rglob("*") if f.is_file()]


@pytest.mark.slow
def test_the_script_fills_a_checkouts_models_and_changes_no_tracked_file(tmp_path):
    ignored = shutil.ignore_patterns("model.pt", "export.json", "*.tar.gz", "[2-9]", "__pycache__")
    models = shutil.copytree(ROOT / "models", tmp_path / "models", ignore=ignored)
    before = {f: f.read_bytes() for f in models.rglob("*") if f.is_file()}
    zipped = shutil.make_archive(tmp_path / "bundle", "zip", DEMO_BUNDLE.parent, "bundle")
    said = run(ROOT / "download_model_repo.sh", "--weights", zipped, "--repository", models)
    assert "exact: Dice 1.0000" in said.stdout and "fast: Dice" in said.stdout
    assert {f: f.read_bytes() for f in before} == before
    assert (models / "segmentation_3d/1/model.pt").exists()


def test_serving_options_reach_the_configs_and_an_owners_edits_survive(repository):
    file = repository / "spleen_seg/config.pbtxt"
    file.write_text(file.read_text().replace("600000000", "123"))
    serving = Serving(gpus=(0, 1), instances=3, dynamic_batching=True)
    add(
        "demo",
        repository,
        Options("spleen_seg", "segmentation_3d", keep_largest=True, serving=serving),
        print,
    )
    pipeline, network = (
        layout.read_config(repository / name) for name in ("spleen_seg", "segmentation_3d")
    )
    assert (
        pipeline.instance_group[0].count,
        pipeline.instance_group[0].gpus,
        network.instance_group[0].gpus,
    ) == (3, [0, 1], [0, 1])
    assert network.HasField("dynamic_batching")
    assert pipeline.parameters["max_input_voxels"].string_value == "123"


def test_a_changed_signature_is_refused(repository):
    with pytest.raises(MonaiTritonError, match="another signature"):
        add("demo", repository, Options("spleen_seg", "segmentation_3d", input_type="int16"), print)
    assert files.versions(repository / "spleen_seg") == [1]


@pytest.mark.parametrize("name", ["../up", "a/b", "/tmp/x", ".hidden", "a b"])
def test_a_models_name_cannot_be_a_path(tmp_path, name):
    for options in (Options(name), Options("fine", name)):
        with pytest.raises(MonaiTritonError, match="cannot name a model"):
            add("demo", tmp_path / "models", options, print)


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as archive:
        archive.writestr("../escaped", "")
    with pytest.raises(MonaiTritonError, match="outside the archive"):
        find_source(str(tmp_path / "bundle.zip"), tmp_path)
    assert not (tmp_path / "escaped").exists()


def test_weights_cannot_run_code_and_must_fit(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"model": Payload()}, tmp_path / "bad.pt")
    with pytest.raises(MonaiTritonError, match="cannot be read"):
        add_spleen(tmp_path / "models", str(tmp_path / "bad.pt"), print)
    with pytest.raises(MonaiTritonError, match="do not fit"):
        add_spleen(tmp_path / "models", str(WEIGHTS), print)
    assert not (tmp_path / "ran").exists() and not (tmp_path / "models").exists()
