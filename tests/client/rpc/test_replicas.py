"""Several real servers, directly and behind a real HAProxy."""

import contextlib
import http.server
import json
import shutil
import threading

import nibabel
import numpy as np
import pytest
import urllib3

from benchmarks.serve import wait_until
from monai_triton import Client, ServerError, ServerUnavailableError
from monai_triton.rpc.connection import Deadline, Endpoint
from monai_triton.rpc.replicas import Replicas
from tests.support import free_port, run, save_nifti, serving, tool
from tests.support.bundles import add_quick
from tests.support.cohort import AFFINE, block, command
from tests.support.replicas import Second, gives_the_right_mask, haproxy


@pytest.mark.parametrize(
    "route",
    [
        pytest.param("direct", marks=pytest.mark.slow),
        pytest.param("grpc", marks=pytest.mark.ci),
        pytest.param("http", marks=pytest.mark.slow),
    ],
)
def test_20_scans_survive_the_death_of_one_of_two_servers(server, tmp_path, route):
    for seed in range(20):
        save_nifti(block(seed), tmp_path / f"in/{seed}.nii")
    with contextlib.ExitStack() as stack:
        doomed = stack.enter_context(Second(server, tmp_path))
        urls = [server.grpc_url, doomed.http_url]
        if route != "direct":
            port = stack.enter_context(haproxy(tmp_path, [server, doomed], route))
            urls = [f"{route}://127.0.0.1:{port}"]
        call = ["segment", tmp_path / "in", "-o", tmp_path / "out", "--model=bright", "--jobs=4"]
        with doomed.holding(then=doomed.process.kill):
            lines = command(*call, "--json", *(f"--url={url}" for url in urls)).stdout.splitlines()
    transports = [json.loads(line)["transport"] for line in lines]
    assert transports == ["shm" if route == "direct" else "wire"] * 20
    for seed in range(20):
        mask = nibabel.load(tmp_path / f"out/{seed}_mask.nii.gz")
        assert np.array_equal(mask.dataobj, block(seed).spleen)


def test_a_reply_to_another_request_is_refused(server):
    """As from a gateway that caches by path."""
    replies = {}

    class Caching(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path not in replies:
                replies[self.path] = urllib3.request(
                    self.command, server.http_url + self.path, body=body, headers=dict(self.headers)
                )
            self.send_response(replies[self.path].status)
            for header in replies[self.path].headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(replies[self.path].data)

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Caching) as gateway:
        threading.Thread(target=gateway.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{gateway.server_port}"
        with Client(url, model="bright", transport="wire") as client:
            assert gives_the_right_mask(client)
            with pytest.raises(ServerError, match="reply to another request"):
                client.segment(block(1).voxels, affine=AFFINE)
        gateway.shutdown()


def test_a_scan_that_kills_servers_reaches_two_at_most():
    replicas, reached = (
        Replicas([Endpoint("grpc", "127.0.0.1", free_port()) for _ in range(4)], 0o600),
        [],
    )

    def fatal(replica, _):
        reached.append(replica)
        raise ServerUnavailableError("gone")

    with contextlib.closing(replicas), pytest.raises(ServerUnavailableError):
        replicas.call(fatal, Deadline(60))
    assert len(reached) == len(set(reached)) == 2


@pytest.mark.slow
def test_replicas_with_different_weights_are_an_error(server, tmp_path):
    def retrain(repository):
        record = repository / "bright/1/export.json"
        other_weights = {"weights": {"sha256": "f" * 64}}
        record.write_text(json.dumps(json.loads(record.read_text()) | other_weights))

    with (
        Second(server, tmp_path, retrain) as other,
        haproxy(tmp_path, [server, other], "http") as port,
    ):
        for urls in ([server.grpc_url, other.grpc_url], f"http://127.0.0.1:{port}"):
            with (
                Client(urls, model="bright") as client,
                pytest.raises(ServerError, match="different weights"),
            ):
                for turn in range(6):
                    client.segment(block().voxels, affine=AFFINE)
                    if turn % 2:  # or round robin would fall in step with the calls
                        client._describe()


@pytest.mark.parametrize("version", [1, 2])
def test_weights_that_no_server_has_any_more_are_forgotten(server, version):
    """As after a `remove` of version 2, or after the repository was made anew."""
    earlier = {"model": "bright", "model_version": version, "weights": {"sha256": "f" * 64}}
    with Client(server.grpc_url, model="bright") as client:
        client._replicas.check_weights(earlier, 0, pinned=False)
        assert gives_the_right_mask(client) and gives_the_right_mask(client, 1)


@pytest.mark.slow
def test_a_client_follows_a_removal_once_every_replica_has_it(quick, flank, tmp_path):
    def version(client):
        return client.segment(flank.voxels, affine=flank.affine).report["model_version"]

    def remove(repository, server):
        run("monai-triton-server", "remove", "a", "--version=2", "--repository", repository)
        wait_until(lambda: "Loaded a_network, version 1." in server.said)

    first, second = tmp_path / "first/models", tmp_path / "second/models"
    for other in (False, True):
        add_quick(quick, first, other=other)
    shutil.copytree(first, second)
    with (
        serving(first) as one,
        serving(second) as two,
        Client(one.grpc_url, model="a") as lone,
        Client([one.grpc_url, two.http_url], model="a") as both,
    ):
        assert (version(lone), version(both)) == (2, 2)
        remove(first, one)
        assert version(lone) == 1
        with pytest.raises(ServerError, match="different weights"):
            version(both), version(both)
        remove(second, two)
        assert (version(both), version(both)) == (1, 1)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_tls_and_a_bearer_token_work_through_a_gateway(server, tmp_path, protocol):
    pem = tmp_path / "gateway.pem"
    subject = ("-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1")
    request = ("req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject)
    run(tool("openssl"), *request, "-out", pem, "-keyout", f"{pem}.key")
    rule = " http-request deny deny_status 401 unless { req.hdr(authorization) -m str 'Bearer sesame' }"
    with haproxy(tmp_path, [server], protocol, f" ssl crt {pem} alpn h2,http/1.1", rule) as port:
        url = f"{protocol}s://127.0.0.1:{port}"
        with Client(url, model="bright", token="sesame", ca_file=pem) as client:
            assert gives_the_right_mask(client)
        for options, cause in (
            ({"ca_file": pem, "token": "x"}, "credentials"),
            ({"token": "sesame"}, "TLS"),
        ):
            with (
                Client(url, **options) as client,
                pytest.raises(ServerError, match=cause) as refusal,
            ):
                client.segment(block().voxels)
            assert refusal.value.code == cause.lower()
