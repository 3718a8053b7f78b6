"""Published weights, from a local web server."""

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

from monai_triton import MonaiTritonError
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.sources import find_source
from monai_triton_server.sources.downloads import Download, fetch
from monai_triton_server.sources.recipes import RECIPES

UNCHECKED = AddOptions(check=False)


@pytest.fixture
def weights(quick):
    return quick / "models/model.pt"


@pytest.fixture
def published(quick, weights, tmp_path, monkeypatch):
    """A bundle without its weights, which a local web server has. Gives a function to list URLs."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (site := tmp_path / "site").mkdir()
    shutil.copy(weights, site / "good.pt")
    (site / "cut.pt").write_bytes(weights.read_bytes()[:1000])
    shutil.copytree(quick / "configs", tmp_path / "bundle/configs")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{web.server_port}")

        def bundle(*names):
            file = tmp_path / "bundle/configs/metadata.json"
            urls = [f"http://127.0.0.1:{web.server_port}/{name}" for name in names]
            download = {
                "urls": urls,
                "checksum": f"md5:{hashlib.md5(weights.read_bytes()).hexdigest()}",
            }
            file.write_text(
                json.dumps(json.loads(file.read_text()) | {"monai_triton": {"download": download}})
            )
            return str(tmp_path / "bundle")

        yield bundle
        web.shutdown()


def test_a_download_falls_back_is_checked_and_is_cached(published, weights, tmp_path):
    add(published("absent.pt", "cut.pt", "good.pt"), tmp_path / "models", UNCHECKED, print)
    record = json.loads((tmp_path / "models/bundle/1/export.json").read_text())
    assert record["weights"]["sha256"] == hashlib.sha256(weights.read_bytes()).hexdigest()
    said = []
    add(published("absent.pt"), tmp_path / "models", UNCHECKED, said.append)
    assert "version 1 is up to date" in said[-1]


def test_each_host_is_held_to_its_own_checksum(published, weights, tmp_path):
    file = Path(published("good.pt")) / "configs/metadata.json"
    download = json.loads(file.read_text())["monai_triton"]["download"]
    own = {download["urls"][0]: f"sha256:{hashlib.sha256(weights.read_bytes()).hexdigest()}"}
    fetched = fetch(Download(**download | {"checksum": "md5:0", "checksums": own}), tmp_path)
    assert fetched.read_bytes() == weights.read_bytes()


@pytest.mark.parametrize("of_member", [False, True])
def test_a_damaged_download_in_the_cache_is_fetched_again(published, weights, tmp_path, of_member):
    with zipfile.ZipFile(packed := tmp_path / "site/all.zip", "w") as archive:
        archive.write(weights, "models/1/model.pt")
    download = find_source(published("all.zip"), None).recipe.download.model_copy(
        update={"member": "1/model.pt", "checksum_of_member": of_member}
    )
    digest = hashlib.md5((weights if of_member else packed).read_bytes()).hexdigest()
    right, wrong = (download.model_copy(update={"checksum": f"md5:{d}"}) for d in (digest, "0"))
    whole = packed.read_bytes()
    for damaged in (b"damaged", whole[:999] + bytes(99) + whole[1098:]):
        (cached := fetch(right, tmp_path)).write_bytes(damaged)
        assert fetch(right, tmp_path).read_bytes() == whole
    assert cached.stat().st_mode == packed.stat().st_mode, "others may share the cache"
    with pytest.raises(MonaiTritonError, match="md5:0"):
        fetch(wrong, tmp_path)
    assert list((tmp_path / "cache/monai-triton").iterdir()) == [cached]


def test_no_recipe_follows_a_branch_or_a_short_commit():
    downloads = [find_source(name, None).recipe.download for name in RECIPES]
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
