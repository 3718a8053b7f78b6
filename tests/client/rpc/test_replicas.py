"""Several real servers, directly and behind a real HAProxy."""

import contextlib
import http.server
import json
import subprocess
import threading

import nibabel
import numpy as np
import pytest
import urllib3

from benchmarks.serve import BIN, Serve
from monai_triton import Client, ServerError, ServerUnavailableError
from monai_triton.rpc.connection import Deadline, Endpoint
from monai_triton.rpc.replicas import Replicas
from tests.support import background, dice, free_port, left_flank, run, save_nifti, tool


@contextlib.contextmanager
def haproxy(folder, servers, protocol, bind="", rules=""):
    port, h2 = free_port(), " proto h2" if protocol == "grpc" else ""
    addresses = [getattr(server, f"{protocol}_url").split("://")[1] for server in servers]
    (folder / "haproxy.cfg").write_text(
        "defaults\n mode http\n timeout connect 2s\n timeout client 120s\n timeout server 120s\n"
        " retries 3\n option redispatch 1\n"
        f"listen triton\n bind 127.0.0.1:{port}{bind or h2}\n balance roundrobin\n{rules}\n"
        + "".join(f" server s{i} {address}{h2}\n" for i, address in enumerate(addresses))
    )
    with background(tool("haproxy"), "-db", "-f", folder / "haproxy.cfg", port=port):
        yield port


@pytest.mark.parametrize(
    "route",
    [
        pytest.param("direct", marks=pytest.mark.slow),
        "grpc",
        pytest.param("http", marks=pytest.mark.slow),
    ],
)
def test_20_scans_survive_the_death_of_one_of_two_servers(
    server, client, repository, tmp_path, route
):
    phantoms = [left_flank(seed) for seed in range(20)]
    for seed, phantom in enumerate(phantoms):
        save_nifti(phantom, tmp_path / f"in/{seed}.nii")
    with contextlib.ExitStack() as stack:
        doomed = stack.enter_context(Serve(repository, tmp_path / "log"))
        urls = [server.grpc_url, doomed.http_url]
        if route != "direct":
            urls = [
                f"{route}://127.0.0.1:{stack.enter_context(haproxy(tmp_path, [server, doomed], route))}"
            ]
        command = [
            BIN / "monai-triton",
            "segment",
            tmp_path / "in",
            "-o",
            tmp_path / "out",
            "--json",
            "--jobs=4",
        ]
        process = stack.enter_context(
            subprocess.Popen([*command, *(f"--url={u}" for u in urls)], stdout=subprocess.PIPE)
        )
        reports = [json.loads(process.stdout.readline()) for _ in range(8)]
        doomed.process.kill()
        reports += map(json.loads, process.stdout)
        assert process.wait() == 0
    assert len(reports) == 20 and 0 < doomed.said.count("status=ok") < 20
    assert {report["transport"] for report in reports} == {"shm" if route == "direct" else "wire"}
    for seed, phantom in enumerate(phantoms):
        expected = client.segment(phantom.voxels, affine=phantom.affine).mask
        assert np.array_equal(nibabel.load(tmp_path / f"out/{seed}_mask.nii.gz").dataobj, expected)


def test_a_reply_to_another_request_is_refused(server, flank):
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
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        with Client(f"http://127.0.0.1:{gateway.server_port}", transport="wire") as client:
            assert client.segment(flank.voxels, affine=flank.affine).mask.any()
            with pytest.raises(ServerError, match="reply to another request"):
                client.segment(flank.voxels[::-1], affine=flank.affine)
        gateway.shutdown()


def test_a_scan_that_kills_servers_reaches_two_at_most():
    replicas, reached = (
        Replicas([Endpoint("grpc", "127.0.0.1", free_port()) for _ in range(4)], 0o600),
        [],
    )

    def fatal(replica):
        reached.append(replica)
        raise ServerUnavailableError("gone")

    with contextlib.closing(replicas), pytest.raises(ServerUnavailableError):
        replicas.call(fatal, Deadline(60))
    assert len(reached) == len(set(reached)) == 2


@pytest.mark.slow
def test_replicas_with_different_weights_are_an_error(server, repository, flank, tmp_path):
    record = repository / "spleen_seg/1/export.json"
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"weights": {"sha256": "f" * 64}})
    )
    with (
        Serve(repository, tmp_path / "log") as other,
        haproxy(tmp_path, [server, other], "http") as port,
    ):
        for urls in ([server.grpc_url, other.grpc_url], f"http://127.0.0.1:{port}"):
            with Client(urls) as client, pytest.raises(ServerError, match="different weights"):
                for turn in range(6):
                    client.segment(flank.voxels, affine=flank.affine)
                    if turn % 2:  # or round robin would fall in step with the calls
                        client._describe()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_tls_and_a_bearer_token_work_through_a_gateway(server, flank, tmp_path, protocol):
    pem = tmp_path / "gateway.pem"
    subject = ("-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1")
    run(
        tool("openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        *subject,
        "-out",
        pem,
        "-keyout",
        f"{pem}.key",
    )
    rule = " http-request deny deny_status 401 unless { req.hdr(authorization) -m str 'Bearer sesame' }"
    with haproxy(tmp_path, [server], protocol, f" ssl crt {pem} alpn h2,http/1.1", rule) as port:
        url = f"{protocol}s://127.0.0.1:{port}"
        with Client(url, token="sesame", ca_file=pem) as client:
            assert dice(client.segment(flank.voxels, affine=flank.affine).mask, flank.spleen) > 0.95
        for options, cause in (
            ({"ca_file": pem, "token": "x"}, "credentials"),
            ({"token": "sesame"}, "TLS"),
        ):
            with Client(url, **options) as client, pytest.raises(ServerError, match=cause):
                client.segment(flank.voxels)
