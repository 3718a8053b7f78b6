"""No result of a part of a series goes out, and no whole series is kept back."""

import contextlib
import json
from types import SimpleNamespace

import pydicom
import pytest
from pynetdicom.association import Association

from benchmarks.peers import associate, drop, store
from benchmarks.serve import wait_until
from monai_triton.node import intake
from monai_triton.node.ledger import Ledger
from monai_triton.node.spool import Spool
from tests.client.node.conftest import (
    QUIET_S,
    Pacs,
    header,
    is_mask_of,
    listed,
    reaches,
    read,
    send,
)
from tests.support.cohort import block, command

SLICES = 12
PHANTOM = block(slices=SLICES)


@pytest.fixture
def small(series):
    return lambda **options: series(PHANTOM, **options)


def stalled(node, files, **options):
    """Gives the association, still open."""
    kept = []
    send(node, files, end=kept.append, **options)
    return kept[0]


def are_whole(node, pacs, *cohort):
    for files in cohort:
        reaches(node, files, "delivered", warnings=[], code="")
    return all([is_mask_of(got, PHANTOM) for got in pacs.of(files)] == [True] for files in cohort)


def are_held(node, pacs, *cohort, **more):
    for files in cohort:
        reaches(node, files, "held", code="interrupted", **more)
    return not any(map(pacs.of, cohort))


def test_nothing_is_segmented_while_its_sender_is_connected(node, pacs, small):
    slow, other = small(), small()
    association = stalled(node, slow[:7])
    idle = associate(node.port, [header(other)])
    send(node, other)
    assert are_whole(node, pacs, other)
    reaches(node, slow, "waiting", cause="its sender is still connected")
    for file in slow[7:]:
        store(association, pydicom.dcmread(file))
    association.release()
    idle.abort()
    assert are_whole(node, pacs, slow, other)


def test_a_sender_that_stalls_between_two_batches_holds_the_series(node, pacs, small):
    send(node, (files := small())[:7])
    association = associate(node.port, [header(files)])
    reaches(node, files, "waiting", cause="its sender is still connected")
    drop(association)
    assert are_held(node, pacs, files)
    send(node, files[7:])
    assert are_whole(node, pacs, files)


def test_a_series_that_was_cut_off_waits_for_its_rest_and_not_for_one_more_image(node, pacs, small):
    cohort = aborted, dropped, spoiled, resent = small(), small(), small(), small()
    send(node, aborted[:7], end=Association.abort)
    send(node, dropped[:7][::-1], end=drop)
    nameless = pydicom.dcmread(spoiled[7])
    del nameless.SeriesInstanceUID
    assert send(node, [*spoiled[:7], nameless]) == {0, 0xA900}
    send(node, resent, end=Association.abort)
    assert are_held(node, pacs, *cohort)
    for count in (8, 9):
        send(node, [*(files[count - 1] for files in cohort[:3]), *resent[:count]])
        assert are_held(node, pacs, *cohort[:3], images=count) and are_held(node, pacs, resent)
    send(node, [*aborted[9:], *dropped[9:], *spoiled[9:], *resent])
    assert are_whole(node, pacs, *cohort)


def test_of_several_associations_each_must_finish_its_share(node, pacs, small):
    shared, overtaken = small(), small()
    send(node, shared[5:9], end=Association.abort)
    send(node, shared[:5])
    lost = stalled(node, overtaken[:7])  # we learn that it is gone only after the rest has come
    send(node, overtaken[7:])
    drop(lost)
    assert are_held(node, pacs, shared) and are_whole(node, pacs, overtaken)
    send(node, shared[9:])
    assert are_whole(node, pacs, shared)


def test_a_cut_spares_the_series_that_an_orderly_sender_had_finished(node, pacs, small):
    done, begun, first, second = small(), small(), small(), small()
    send(node, [*done, *begun[:7]], end=Association.abort)
    send(node, [*first[:4], *second[:4], *first[4:7], *second[4:7]], end=Association.abort)
    assert are_whole(node, pacs, done) and are_held(node, pacs, begun, first, second)


@pytest.mark.slow
def test_with_an_association_for_each_image_one_that_fails_holds_the_series(node, pacs, small):
    files = small()
    for file in files[:7]:
        send(node, [file])
    drop(associate(node.port, [header(files)]))
    assert are_held(node, pacs, files)
    for file in files[7:]:
        send(node, [file])
    assert are_whole(node, pacs, files)


def test_a_clean_release_does_not_hide_what_the_headers_show(node, pacs, small):
    backwards, counted = small()[::-1], small(ImagesInAcquisition=SLICES)
    study = {"StudyInstanceUID": pydicom.uid.generate_uid()}
    earlier, later = small(**study), list(map(pydicom.dcmread, small(**study)))
    for image in later:
        image.InstanceNumber += SLICES
    send(node, [*backwards[:7], *counted[:-1], *later])
    assert "numbers start at 6" in reaches(node, backwards, "held")["cause"]
    assert "11 of the 12 images" in reaches(node, counted, "held")["cause"]
    reaches(node, [later[0].filename], "held")
    send(node, [*backwards[7:], counted[-1], *earlier])
    assert are_whole(node, pacs, backwards, counted)
    reaches(node, [later[0].filename], "delivered", warnings=[])


def test_the_user_releases_a_series_as_it_is_and_a_retry_does_not(node, pacs, small):
    send(node, (files := small())[:7], end=Association.abort)
    id = reaches(node, files, "held")["id"]
    said = command("spool", node.spool, id).stdout
    assert "interrupted: its sender was cut off" in said and "--release" in said
    command("spool", node.spool, id, "--retry")
    wait_until(lambda: node.count(f"{id}: held") == 2)
    assert are_held(node, pacs, files)
    assert "need the ID" in command("spool", node.spool, "--release", status=2).stderr
    command("spool", node.spool, id, "--release")
    assert "interrupted" in reaches(node, files, "delivered")["warnings"]
    seg = read(*pacs.of(files))
    assert seg.NumberOfFrames == 7 and "doubtful" in seg.SeriesDescription
    send(node, files[7:8])
    reaches(node, files, "held", images=8)


@pytest.mark.ci
def test_a_kill_cuts_off_what_was_on_its_way_and_accept_lets_it_pass(new_node, pacs, small):
    cut, singly, accepted, whole = small(), small(), small(), small()
    with new_node("--quiet-seconds=60") as node:
        stalled(node, cut[:7])
        stalled(node, accepted[:7])
        for file in singly[:3]:
            send(node, [file])
        send(node, whole)
        node.kill()
        node.start(f"--quiet-seconds={QUIET_S}")
        assert are_held(node, pacs, cut, singly, accepted) and are_whole(node, pacs, whole)
        send(node, [*cut[7:], *singly[3:]])
        assert are_whole(node, pacs, cut, singly)
        node.kill()
        node.start(f"--quiet-seconds={QUIET_S}", "--accept=interrupted")
        assert "interrupted" in reaches(node, accepted, "delivered")["warnings"]


def test_a_sender_that_our_own_time_limit_ends_was_cut_off(small, tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "_SILENCE_S", 0.5)
    settings = SimpleNamespace(host="127.0.0.1", port=0, title="NODE", callers=(), quiet_s=0)
    settings.min_free_bytes, settings.max_image_bytes = 0, 10**6
    with Spool.owned(tmp_path / "spool") as spool:
        ledger = Ledger(spool, settings, print)
        with intake.Intake(ledger).listening() as port:
            association = stalled(SimpleNamespace(port=port), small()[:3])
            wait_until(lambda: association.is_aborted)
            assert wait_until(lambda: [e.awaited for e in spool.entries().values() if e.cut]) == [
                (4,)
            ]


@pytest.mark.ci
def test_what_format_1_left_unsent_goes_out_only_if_nothing_speaks_against_it(new_node, small):
    pacs, cohort = Pacs(), [small() for _ in range(4)]
    stalled_once, doubted, counted, whole = cohort
    with new_node(send_to=pacs.address) as node, contextlib.ExitStack() as stack:
        send(node, [*stalled_once[:7], *doubted, *counted[:7], *whole])
        folders = [node.spool / "series" / reaches(node, f, "sending")["id"] for f in cohort]
        node.kill()
        (node.spool / "spool.json").write_text('{"format_version": 1}')
        marks = ({"unfinished": True}, {"warnings": ["not_hounsfield"]}, {}, {})
        for folder, mark in zip(folders, marks, strict=True):
            state = json.loads((folder / "state.json").read_text())
            state |= state["results"]["bright"] | mark
            new = ("results", "code", "cut", "awaited", "accepted", "format_version")
            (folder / "state.json").write_text(
                json.dumps({k: state[k] for k in state.keys() - new})
            )
        for file in (folders[2] / "images").iterdir():
            image = pydicom.dcmread(file)
            image.ImagesInAcquisition = SLICES
            image.save_as(file)
        pacs.start()
        stack.callback(pacs.stop)
        node.start("--labels=absent")  # so that nothing can be made anew
        reaches(node, whole, "delivered")
        assert [line["state"] for line in listed(node)] == ["delivered", *["waiting"] * 3]
        assert len(pacs.got) == 1
    assert json.loads((node.spool / "spool.json").read_text()) == {"format_version": 3}
