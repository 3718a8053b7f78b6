"""Who gets anything from the review and the gateway, over their ports or from their files."""

import contextlib
import json
import os
import pty
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urljoin

import nibabel
import numpy as np
import pytest
import requests

from benchmarks.parts.review import reviewing
from benchmarks.serve import BIN, wait_until
from monai_triton.web import access
from tests.client.web.viewers import gateway, plugin
from tests.support import run, save_nifti
from tests.support.cohort import block
from tests.support.study import save_labels

# It imports first, since Python itself may lie where that account cannot look.
AS_NOBODY = """
import encodings.idna, http.client, json, os, sys
os.setgroups([]), os.setgid(65534), os.setuid(65534)

def opens(target):
    if target.startswith("/"):
        try:
            return os.listdir(target) is not None if os.path.isdir(target) else bool(open(target))
        except PermissionError:
            return False
    method, url = target.split()
    host, path = url.removeprefix("http://").split("/", 1)
    connection = http.client.HTTPConnection(host)
    connection.request(method, "/" + path)
    return connection.getresponse().status != 403

print(json.dumps([target for target in sys.argv[1:] if opens(target)]))
"""


@pytest.fixture
def nobody():
    """Of some files, and requests such as `GET URL`, those that are open to another account."""
    if os.geteuid() or sum(map(int, Path("/proc/self/uid_map").read_text().split()[2::3])) < 65535:
        pytest.skip("only a real root can act as another account")
    return lambda *targets: json.loads(run(sys.executable, "-c", AS_NOBODY, *targets).stdout)


@pytest.fixture
def open_folder():
    """Unlike `tmp_path`, it can be reached by all."""
    (folder := Path(tempfile.mkdtemp(dir="/tmp"))).chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("listens", "calls"),
    [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")],
)
def test_a_socket_is_our_own_only_while_it_is_open(listens, calls):
    def family(host):
        return socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        socket.create_server(("::1" if ":" in calls else calls, 0), family=family(calls)).close()
    except OSError:
        pytest.skip("there is no IPv6")
    with (
        socket.create_server((listens, 0), family=family(listens)) as listener,
        socket.socket(family(calls)) as caller,
    ):
        caller.connect((calls, listener.getsockname()[1]))
        with listener.accept()[0] as taken:
            scope = {"client": taken.getpeername(), "server": taken.getsockname(), "headers": []}
            assert access.is_same_account(scope)
            assert not access.is_same_account(scope | {"server": (listens, 1)})
            caller.close()  # Linux now lists it as root's
            assert not access.is_same_account(scope)


def test_a_system_that_lists_no_sockets_is_noticed(monkeypatch, tmp_path):
    assert access.knows_accounts()
    monkeypatch.setattr(access, "_TABLES", [tmp_path / "missing"])
    assert not access.knows_accounts()


@pytest.mark.ci
def test_another_account_gets_nothing_from_the_gateway_without_its_key(
    server, nobody, open_folder, tmp_path
):
    (data := open_folder / "data").mkdir()
    (data / "scans").mkdir()
    (earlier := data / "scans/earlier.nii.gz").write_bytes(b"as 0.2.0 left it")
    for path in (data, data / "scans", earlier):
        path.chmod(0o755)
    assert nobody(earlier)
    with gateway(server.grpc_url, open_folder) as url:
        slicer = plugin().MONAILabelClient(url, str(tmp_path))
        slicer.upload_image(str(save_nifti(block(), tmp_path / "scan.nii.gz")), "a")
        for seed in (0, 1):
            slicer.save_label("a", str(save_labels(block(seed).spleen, tmp_path / "label.nii")))
        files = list(data.rglob("*"))
        assert len(files) > 12 and nobody(*files) == []
        key = (data / "gateway.key").read_text().strip()
        calls = ["GET {}/info/", "GET {}/logs/", "GET {}/models", "POST {}/infer/bright?image=a"]
        calls += ["PUT {}/datastore/?image=a", "POST {}/infer?model_name=bright"]
        for without in (url, f"{url}/{key[:-1]}", f"{url}/{key}0"):
            assert nobody(*(call.format(without) for call in calls)) == []
        keyed = [call.format(f"{url}/{key}") for call in calls]
        assert nobody(*keyed) == keyed
        for header in ("X-Forwarded-For", "Forwarded"):  # a proxy of our own speaks for others
            proxied = {header: "127.0.0.1"}
            assert "needs its key" in requests.get(f"{url}/info/", headers=proxied).text
            assert requests.get(f"{url}/{key}/info/", headers=proxied | {"Host": "gate.test"}).ok
    assert key not in (open_folder / "log").read_text()


@pytest.mark.ci
def test_off_loopback_all_need_the_key_which_each_plugin_can_carry(server, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/gateway.key").write_text("from-an-earlier-start\n")
    scan = save_nifti(block(), tmp_path / "scan.nii.gz")
    with gateway(server.grpc_url, tmp_path, "--host=0.0.0.0") as printed:
        plain, key = printed.replace("0.0.0.0", "127.0.0.1").rsplit("/", 1)
        assert key == "from-an-earlier-start"
        with pytest.raises(plugin().MONAILabelClientException, match="needs its key"):
            plugin().MONAILabelClient(plain).info()
        url = f"{plain}/{key}/"
        slicer = plugin().MONAILabelClient(url, str(tmp_path))
        assert not slicer.auth_enabled()
        slicer.upload_image(str(scan), "a")
        mask, _ = slicer.infer("bright", "a", {"result_extension": ".nii"})
        assert np.array_equal(nibabel.load(mask).dataobj, block().spleen)
        assert requests.get(urljoin(url, "info/")).ok  # as OHIF joins them
        for typed in (url, url[:-1]):  # and as MONAIAuto3DSeg does
            files = {"image_file": scan.read_bytes()}
            reply = requests.post(typed + "/infer?model_name=bright", files=files)
            assert reply.content.startswith(b"NRRD")
    assert (tmp_path / "log").read_text().count(key) == 1


@pytest.mark.ci
def test_the_review_serves_nothing_without_its_token(study):
    with reviewing(study) as (url, _):
        plain, state = (
            urljoin(url, "/"),
            requests.get(f"{url}api/cases").json()["cases"][0]["state"],
        )
        case = f"case=001&state={state}"
        pages = ("", "review.js", "api/cases", f"api/view?{case}", f"api/thumbnail?{case}")
        for path in (*pages, f"api/volume?{case}&name=scan"):
            reply = requests.get(url + path)
            assert reply.ok and not reply.cookies
            for without in (plain, f"{url[:-2]}/", f"{plain}é/"):
                assert requests.get(without + path).status_code == 403
        said = {"case": "001", "state": state, "verdict": "accepted"}
        assert requests.post(f"{plain}api/verdicts", json=said).status_code == 403
        assert requests.get(url[:-1]).url == url
    assert not (study / "verdicts").exists()


@pytest.mark.ci
def test_the_address_that_ps_shows_of_the_browser_is_of_no_use_to_another_account(
    study, nobody, tmp_path
):
    (opener := tmp_path / "xdg-open").write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    opener.chmod(0o755)
    environment = os.environ | {"DISPLAY": ":99", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with contextlib.ExitStack() as stack:
        screen, terminal = (stack.enter_context(open(end, "rb", 0)) for end in pty.openpty())
        command = [BIN / "monai-triton", "review", study]
        process = stack.enter_context(subprocess.Popen(command, stdout=terminal, env=environment))
        stack.callback(process.terminate)
        shown = wait_until(lambda: "".join(map(Path.read_text, tmp_path.glob("opened"))).strip())
        printed = re.search(r"http://\S+", screen.readline().decode())[0]
        assert nobody(f"GET {shown}", f"GET {urljoin(shown, '/api/cases')}") == []
        assert requests.get(shown).url == printed
        assert requests.get(shown).status_code == 403
