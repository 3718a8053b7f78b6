"""A node with several models: `bright`, which names no modality, and `spleen_seg`, which is for CT."""

import io
from unittest import mock

import highdicom
import numpy as np
import pytest
import urllib3

from benchmarks.serve import wait_until
from monai_triton_server.demo.phantom import Phantom
from tests.client.node.conftest import Pacs, is_mask_of, listed, reaches, read, send
from tests.client.web.viewers import gateway, plugin
from tests.server.backend.test_chains import inputs_run
from tests.support import save_nifti, serving
from tests.support.cohort import block, command
from tests.support.dicom import LPS, on_grid
from tests.support.thresholds import added, body

BOTH = ("--model=spleen_seg", "--model=bright")


@pytest.fixture(scope="module")
def node(new_node):
    with new_node(*BOTH, rule=("--series=bright:description=abdomen",)) as node:
        yield node


def makers(pacs, files):
    """For each SEG that the PACS got, the model of each of its segments."""
    return sorted(
        [s.SegmentationAlgorithmIdentificationSequence[0].AlgorithmName for s in segments]
        for segments in (read(got).SegmentSequence for got in pacs.of(files))
    )


def labels_of(content, phantom):
    volume = highdicom.seg.segread(io.BytesIO(content)).get_volume(combine_segments=True)
    return on_grid(volume.array, LPS @ volume.affine, phantom)


def states(line):
    return {name: own["state"] for name, own in line["models"].items()}


def unlike_a_ct(phantom):
    """A scan that `spleen_seg` refuses, since it has lost its intercept."""
    return Phantom(phantom.voxels + 1024, None, phantom.affine)


def test_each_model_takes_its_own_series_and_gives_its_own_seg(node, pacs, series, flank, client):
    ct, chest, mr = series(flank), series(flank, SeriesDescription="Chest"), series(Modality="MR")
    send(node, [*ct, *chest, *mr])
    assert [states(reaches(node, files, "delivered")) for files in (ct, chest, mr)] == [
        {"spleen_seg": "delivered", "bright": "delivered"},
        {"spleen_seg": "delivered", "bright": "passed_over"},
        {"spleen_seg": "passed_over", "bright": "delivered"},
    ]
    assert makers(pacs, ct) == [["bright"], ["spleen_seg"]]
    assert makers(pacs, chest) == [["spleen_seg"]] and makers(pacs, mr) == [["bright"]]
    spleen, bright = (labels_of(got, flank) for got in pacs.of(ct))
    assert np.array_equal(spleen, client.segment(flank.voxels, affine=flank.affine).mask)
    assert np.array_equal(bright, flank.voxels > 50)
    assert len({read(got).SeriesInstanceUID for got in pacs.of(ct)}) == 2


@pytest.mark.ci
def test_a_refusal_neither_holds_back_nor_repeats_another_models_result(node, pacs, series, flank):
    send(node, files := series(unlike_a_ct(flank)))
    line = reaches(node, files, "failed", code="not_hounsfield")
    wait_until(lambda: states(listed(node, line["id"])[0])["bright"] == "delivered")
    said = command("spool", node.spool, line["id"]).stdout
    assert "failed       spleen_seg  not_hounsfield: " in said and "delivered    bright" in said
    command("spool", node.spool, "--retry")
    wait_until(lambda: node.count(f"{line['id']}: spleen_seg: set aside") == 2)
    command("spool", node.spool, line["id"], "--accept=not_hounsfield")
    assert reaches(node, files, "delivered")["run"] == 1
    assert node.count(f"{line['id']}: bright: ") == 2, "it was segmented once, and delivered once"
    assert makers(pacs, files).count(["bright"]) == 1


@pytest.mark.slow
def test_a_missing_model_and_a_kill_lose_and_repeat_nothing(new_node, series, request):
    pacs, files = Pacs(), series()
    request.addfinalizer(pacs.stop)

    def has(**wanted):
        wait_until(lambda: [states(line) for line in listed(node)] == [wanted])

    with new_node("--model=absent", "--model=bright", send_to=pacs.address) as node:
        send(node, files[:-1])
        has(absent="waiting", bright="sending")
        node.kill()
        pacs.start()
        node.start()
        has(absent="waiting", bright="delivered")
        assert "no segmentation model absent" in reaches(node, files, "waiting")["cause"]
        send(node, files)  # with a late image
        wait_until(lambda: node.count("bright: delivered run 2"))
        node.kill()
        node.command.remove("--model=absent")
        node.start()
        assert states(reaches(node, files, "delivered", run=2)) == {"bright": "delivered"}
    assert len(pacs.got) == 2 and is_mask_of(pacs.got[1], block())


@pytest.mark.slow
def test_a_merged_result_is_whole_or_is_not_sent(new_node, pacs, series, flank, client):
    options = ("--model=bright", "--model=spleen_seg", "--merge", "--labels=spleen_seg:spleen")
    ct, mr, refused = series(flank), series(Modality="MR"), series(unlike_a_ct(flank))
    with new_node(*options) as node:
        send(node, [*ct, *mr, *refused])
        assert states(reaches(node, ct, "delivered")) == {"bright+spleen_seg": "delivered"}
        reaches(node, mr, "delivered")
        assert reaches(node, refused, "failed")["cause"].startswith("spleen_seg: ")
    assert makers(pacs, ct) == [["bright", "spleen_seg"]] and makers(pacs, mr) == [["bright"]]
    spleen = client.segment(flank.voxels, affine=flank.affine).mask
    assert np.array_equal(labels_of(pacs.of(ct)[0], flank), np.where(spleen, 2, flank.voxels > 50))
    assert not pacs.of(refused)


@pytest.mark.slow
def test_an_organ_that_is_not_found_is_no_finding_of_nothing(new_node, pacs, series, tmp_path):
    added(models := tmp_path / "models", "rough", {"organ": 50, "spot": 200})
    added(models, "spots", {"spot": 200}, "crop: {model: rough, labels: [organ], margin_mm: 10}")
    options = ("--model=rough", "--model=spots", "--format=dicom-sr")
    whole, lacking, merged = series(body()), series(body(organ=False)), series(body(organ=False))
    with serving(models) as server:
        with new_node(*options, url=server.grpc_url) as node:
            send(node, [*whole, *lacking])
            reaches(node, whole, "delivered")
            own = reaches(node, lacking, "delivered")["models"]["spots"]
        assert inputs_run(server, "rough") + inputs_run(server, "spots") == 2, "once for a series"
        with new_node(*options, "--merge", url=server.grpc_url) as node:
            send(node, merged)
            reaches(node, merged, "delivered", warnings=["organ_not_found"])
        with gateway(server.grpc_url, tmp_path) as url:
            slicer = plugin().MONAILabelClient(url, str(tmp_path), "anna")
            slicer.infer(
                "spots", "x", {}, file=str(save_nifti(body(organ=False), tmp_path / "x.nii"))
            )
            told = urllib3.request("GET", f"{url}/logs/").data.decode()
    assert own["state"] == "passed_over" and "was not found" in own["cause"]
    assert [len(pacs.of(files)) for files in (whole, lacking, merged)] == [4, 2, 2]
    assert all("rough," in read(got).SeriesDescription for got in pacs.of(lacking))
    assert all("incomplete" in read(got).SeriesDescription for got in pacs.of(merged))
    assert "spots: organ not found. Warning: " in told


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--model=a", "--model=a"], "each model once"),
        (["--model=a", "--merge"], "needs several models"),
        ([*BOTH, "--series=brigt:thinnest"], "none of the node's models"),
        ([*BOTH, "--series=bright:thinest"], "a series rule is"),
        ([*BOTH, "--labels=spleen"], "MODEL:NAME"),
        ([*BOTH, "--labels=bright:"], "MODEL:NAME"),
        ([*BOTH, "--series=description=a:b", "--labels=bright:spleen"], None),
        (["--model=a", "--labels=grade:2"], None),
    ],
)
def test_mistakes_are_refused_at_the_start(options, said, tmp_path):
    call = ("receive", "--spool", tmp_path, "--send-to=A@127.0.0.1:1", *options)
    with mock.patch("monai_triton.node.service.serve") as serve:
        error = command(*call, status=2 if said else 0).stderr
    assert serve.called != bool(said) and (said or "") in " ".join(error.split())
