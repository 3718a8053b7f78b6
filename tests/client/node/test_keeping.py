"""Nothing that was acknowledged is lost."""

import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from benchmarks.serve import wait_until
from monai_triton.node import delivery
from monai_triton.node.associations import IncomingAssociation
from monai_triton.node.entries import ResultEntry, SpoolEntry
from monai_triton.node.ledger import IncomingImage, Ledger, ResultKey
from monai_triton.node.settings import Peer
from monai_triton.node.spool import ImageKey, Spool
from tests.client.node.conftest import Pacs, header, is_mask_of, listed, reaches, read, send
from tests.support import free_port
from tests.support.cohort import block, command


def test_an_image_its_folders_and_its_state_are_synced_before_it_counts(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def note(descriptor):
        fsync(descriptor)
        path = Path(f"/proc/self/fd/{descriptor}")
        synced.append({*os.listdir(path)} if path.is_dir() else path.read_bytes())

    arrival = IncomingImage("a-b", ImageKey("c", "d", "e"), "1", "1.3", "SCANNER")
    with Spool.owned(tmp_path) as spool:
        monkeypatch.setattr(os, "fsync", note)
        ledger = Ledger(spool, SimpleNamespace(quiet_s=1, min_free_bytes=0), print)
        assert ledger.receive(IncomingAssociation(("SCANNER", "")), arrival, b"pixels")
    order = [b"pixels", {arrival.id}, {"state.json"}, {"state.json", "images"}, {str(arrival.key)}]
    assert [entry for entry in synced if entry in order] == order


@pytest.mark.ci
def test_after_a_kill_half_a_series_waits_a_full_quiet_time_for_the_rest(new_node, pacs, series):
    files = series()
    with new_node("--quiet-seconds=3") as node:
        send(node, files[:10])
        node.kill()
        time.sleep(3)
        node.start()
        time.sleep(1.5)
        send(node, files[10:])
        reaches(node, files, "delivered", run=1)
    assert is_mask_of(*pacs.of(files), block())


@pytest.mark.ci
def test_results_outlive_outages_and_kills_and_a_refused_one_holds_up_no_other(
    new_node, server, series
):
    pacs, first, second = Pacs(), series(), series(block(1))
    unwanted = header(first).StudyInstanceUID
    with new_node(url=f"grpc://127.0.0.1:{free_port()}", send_to=pacs.address) as node:
        send(node, [*first, *second])
        wait_until(lambda: "no server answers" in reaches(node, first, "waiting")["cause"])
        node.kill()
        node.command = [own for own in node.command if not own.startswith("--url")]
        node.start(f"--url={server.grpc_url}")
        for files in (first, second):
            reaches(node, files, "sending", cause=f"{pacs.address} does not answer")
        node.kill()
        lost = node.spool / "series" / reaches(node, second, "sending")["id"] / "results"
        shutil.rmtree(lost)  # it is made again
        pacs.status = lambda dataset: 0xA700 * (unwanted == dataset.StudyInstanceUID)
        pacs.start()
        try:
            node.start(f"--url={server.grpc_url}")
            reaches(node, second, "delivered", cause="")
            assert "status 0xa700" in reaches(node, first, "sending")["cause"]
            pacs.status = lambda dataset: 0
            reaches(node, first, "delivered", cause="")
        finally:
            pacs.stop()
    assert is_mask_of(*pacs.of(first), block()) and is_mask_of(*pacs.of(second), block(1))


@pytest.mark.ci
def test_with_too_little_disk_it_refuses_and_takes_no_part_for_the_whole(new_node, pacs, series):
    files, other = series(), series()
    with new_node("--quiet-seconds=60") as node:
        send(node, files[:10])
        node.kill()
        node.start("--min-free-gb=1e9", "--quiet-seconds=1.5")
        assert send(node, [*files[10:], *other]) == {0xA700} and send(node, files[:10]) == {0}
        assert "10 of its images could not be stored" in reaches(node, files, "failed")["cause"]
        assert reaches(node, other, "failed")["images"] == 0 and node.count("too little space") == 1
        node.kill()
        node.start("--quiet-seconds=0.7")
        assert send(node, [*files[10:], *other[3:]]) == {0}
        reaches(node, files, "delivered")
        assert reaches(node, other, "failed", images=17)["cause"].startswith("3 of its images")
    assert is_mask_of(*pacs.of(files), block())


@pytest.mark.ci
def test_only_what_is_done_expires_and_its_part_is_not_taken_for_a_new_series(
    new_node, pacs, series
):
    files, holed = series(), series(keep=[0, 1, 2, 3, 9, 10, 11])
    with new_node(f"--keep-days={1 / 86400}") as node:
        send(node, [*holed, *files])
        wait_until(lambda: node.count("expired"))
        wait_until(lambda: len(list(node.spool.rglob("*.dcm"))) == len(holed))
        assert [line["state"] for line in listed(node)] == ["failed"]
        send(node, files[-5:])
        assert "had 20 before it expired" in reaches(node, files, "failed")["cause"]
        send(node, files)
        wait_until(lambda: node.count("expired") == 2)
        shutil.rmtree(node.spool / "series" / listed(node)[0]["id"])  # the way to drop one
        assert send(node, holed) == {0} and reaches(node, holed, "failed")["images"] == 7
    first, again = map(read, pacs.of(files))
    assert first.SOPInstanceUID == again.SOPInstanceUID


@pytest.mark.ci
def test_a_series_that_keeps_ending_the_node_is_set_aside_until_it_is_retried(
    new_node, pacs, series
):
    files = series()
    with new_node("--quiet-seconds=60") as node:
        send(node, files)
        node.kill()
        (id,) = (spool := Spool(node.spool)).entries()
        for _ in range(5):
            if not (child := os.fork()):
                with Ledger(spool, None, print).at_risk(id):
                    os._exit(0)
            os.waitpid(child, 0)
        node.start("--quiet-seconds=0")
        assert "ended 5 times" in reaches(node, files, "failed")["cause"]
        node.kill()
        command("spool", node.spool, "--retry")
        node.start()
        reaches(node, files, "delivered")
    assert is_mask_of(*pacs.of(files), block())


@pytest.mark.ci
@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--model=splen", "the server has no segmentation model splen; it has: bright, spleen_seg"),
        ("--labels=splen", "bright: the model has no label 'splen'; did you mean 'spleen'?"),
    ],
)
def test_a_mistyped_option_loses_nothing(new_node, series, option, cause):
    files = series()
    with new_node(option) as node:
        send(node, files)
        reaches(node, files, "waiting", cause=cause)
        assert cause in node.said


@pytest.mark.ci
def test_an_unsent_result_stays_back_once_it_is_known_to_be_of_a_part(new_node, series):
    pacs, files, other = Pacs(), series(), series()
    with new_node(send_to=pacs.address) as node:
        send(node, files[:10])
        reaches(node, files, "sending")
        send(node, [*files[11:], *other])
        reaches(node, files, "failed")
        pacs.start()
        try:
            reaches(node, other, "delivered")
            send(node, files[10:11])
            reaches(node, files, "delivered")
        finally:
            pacs.stop()
    assert is_mask_of(*pacs.of(files), block())


@pytest.mark.ci
def test_peers_that_hang_in_the_middle_of_a_message_do_not_keep_it_from_stopping(new_node, series):
    files = series()
    with (
        socket.create_server(("127.0.0.1", 0)) as deaf,
        new_node(send_to=f"PACS@127.0.0.1:{deaf.getsockname()[1]}") as node,
        socket.create_connection(("127.0.0.1", node.port)),
        socket.create_connection(("127.0.0.1", node.port)) as sender,
    ):
        send(node, files)
        deaf.settimeout(60)
        with deaf.accept()[0] as pacs:
            for peer, kind in ((sender, b"\x01"), (pacs, b"\x02")):
                peer.sendall(kind + b"\x00\x00\x00\x01\x00half")
            time.sleep(0.5)
            node.process.terminate()
            node.process.wait(25)  # sooner than any of their time limits
    reaches(node, files, "sending")


def test_a_pacs_that_falls_silent_in_the_middle_of_a_message_is_called_again(monkeypatch):
    monkeypatch.setattr(delivery, "_SILENCE_S", 0.3)
    ledger = mock.Mock(unsent=lambda: {"id": ("seg",)})
    with socket.create_server(("127.0.0.1", 0)) as deaf, ThreadPoolExecutor() as pool:
        peer = Peer("PACS", *deaf.getsockname())
        step = pool.submit(
            delivery.ResultSender(ledger, SimpleNamespace(send_to=peer, title="A", formats=())).step
        )
        with deaf.accept()[0] as pacs:
            pacs.sendall(b"\x02\x00\x00\x00\x01\x00half")
            step.result(20)
    ledger.not_sent.assert_called_once_with("id", f"{peer} does not answer")


def test_on_a_full_disk_a_confirmed_result_is_not_sent_again(tmp_path, monkeypatch):
    with Spool.owned(tmp_path) as spool:
        result = ResultEntry(outcome="segmented", unsent=("seg", "sr"))
        spool.save("a-b", SpoolEntry(outcome="settled", results={"m": result}))
        ledger = Ledger(spool, None, print)
        monkeypatch.setattr(spool, "save", mock.Mock(side_effect=OSError(28, "No space")))
        ledger.sent(ResultKey("a-b", "m"), "seg")
    assert ledger.unsent() == {("a-b", "m"): ("sr",)}
