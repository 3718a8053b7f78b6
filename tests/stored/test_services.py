"""A release's spool, and its gateway's uploads and labels."""

import nibabel
import numpy as np
import pytest

from benchmarks.peers import Node
from monai_triton import evaluate
from tests.client.node.conftest import Pacs, is_mask_of, listed, reaches, read, send
from tests.client.web.viewers import gateway, plugin
from tests.stored.archives import LATER_RELEASES
from tests.support.cohort import block, contents
from tests.support.study import save_labels

pytestmark = [pytest.mark.ci, pytest.mark.parametrize("release", LATER_RELEASES)]


def test_the_node_goes_on_where_it_stopped(stored, served, seen, request):
    (pacs := Pacs()).start()
    request.addfinalizer(pacs.stop)
    options = ("--model=bright", "--format=dicom-sr", "--quiet-seconds=0.7", "--keep-days=36500")
    node = Node(stored / "node", served.grpc_url, pacs.address, "--series=all", *options)
    sent = {folder.name: sorted(folder.iterdir()) for folder in (stored / "node/sent").iterdir()}
    then = {line["state"]: line for line in seen["spool"]}
    now = {line["state"]: line for line in listed(node)}
    assert len(then) == 5 and all(line.items() <= now[s].items() for s, line in then.items())
    unsent = sorted((node.spool / "series" / then["sending"]["id"]).glob("results/*"))
    unsent = [read(file.read_bytes()) for file in unsent]
    with node:
        for state in ("sending", "waiting"):
            reaches(node, sent[state], "delivered", run=1)
        assert send(node, sent["delivered"]) == {0}
        for state in ("delivered", "failed", "passed_over"):
            reaches(node, sent[state], state, run=then[state]["run"])
    assert len(unsent) == 2 and list(map(read, pacs.of(sent["sending"]))) == unsent
    assert is_mask_of(pacs.of(sent["waiting"])[0], block(4))
    assert len(pacs.got) == 4, "nothing goes out twice"


def test_the_gateways_labels_are_scored_and_its_uploads_still_known(stored, served, bright):
    data, results = stored / "gateway/data", stored / "scored"
    bright(data / "scans", "-o", results)
    (score,) = evaluate(results, reference=f"{data}/labels/{{case}}.seg.nrrd")
    assert (score["case"], score["dice"]) == ("liver_1", pytest.approx(1 - 1 / 5))
    labels = contents(data / "labels") | contents(data / "earlier")
    with gateway(served.grpc_url, data.parent, "--model=bright", "--keep-hours=876000") as url:
        slicer = plugin().MONAILabelClient(url, str(stored), "anna")
        mask, _ = slicer.infer("bright", "liver 1", {"result_extension": ".nii"})
        assert np.array_equal(nibabel.load(mask).dataobj, block().spleen)
        third = save_labels(block(1).spleen, stored / "third.nii.gz")
        kept = slicer.save_label("liver 1", str(third), params={"label_info": []})
    assert kept["label"] == "labels/anna/liver_1.seg.nrrd"
    assert len(labels) == 2 and labels == contents(data / "earlier")
    with pytest.warns(UserWarning, match="other readers"):
        (score,) = evaluate(results, reference=f"{data}/labels/{{case}}.seg.nrrd")
    assert score["dice"] == pytest.approx(2 * 5 / (5 + 6)), "of the label that was submitted last"
    both = evaluate(results, reference=f"{data}/labels/{{rater}}/{{case}}.seg.nrrd")
    assert {row["rater"]: row["dice"] for row in both} == pytest.approx(
        {"(unnamed)": 1 - 1 / 5, "anna": 2 * 5 / (5 + 6)}
    )
