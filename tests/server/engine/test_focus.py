"""Focused mode, against the mask that MONAI makes from all its windows."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_triton_server.demo.phantom import centred_affine, make_phantom
from monai_triton_server.engine.tiling import blend, window_cache
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.stored import Export, Label
from tests.support.engine import Follower, by_monai, changed, segment, warned
from tests.support.strategies import seeded

SHAPE = (72, 64, 56)
AFFINE = np.diag([1.5, 1.5, 2, 1])  # the network's own spacing
TISSUE, A, B = 0.1, 0.5, 0.9  # as the network sees them
LOCAL = Export(stride=1)


def scene(*balls, shape=SHAPE):
    """Each ball has a value, a centre and a radius."""
    places = torch.stack(torch.meshgrid(*map(torch.arange, shape), indexing="ij"), -1)
    values = torch.full(shape, TISSUE)
    values[0, 0, 0] = 0
    for value, centre, radius in balls:
        values[(places - torch.tensor(centre)).square().sum(-1) <= radius**2] = value
    return values[None] * 221 - 57


def by_value(windows):
    """Where an edge lies depends on the place in the window, so that a missing window shows."""
    seen = windows + torch.linspace(-0.12, 0.12, windows.shape[-1])
    return 100 * torch.cat([0.2 - (seen - value).abs() for value in (TISSUE, A, B)], 1)


def step(name, **arguments):
    return {"_target_": name, "keys": "pred", **arguments}


def both(spec, scan, network=by_value, export=None, affine=AFFINE, **request):
    """Focused mode's result, once its mask is seen to be exact mode's; and the share that ran."""
    exact = segment(spec, scan, affine, network, export, **request)
    focused = segment(spec, scan, affine, network, export, mode="focused", **request)
    assert focused.mode == "focused" and torch.equal(focused.mask, exact.mask)
    return focused, 1 - focused.windows["skipped"] / sum(exact.windows.values())


LARGEST = step("KeepLargestConnectedComponentd")
SOFTMAX, SIGMOID = step("Activationsd", softmax=True), step("Activationsd", sigmoid=True)
ARGMAX, BACK = step("AsDiscreted", argmax=True), step("Invertd", nearest_interp=False)
NEAREST = step("Invertd", nearest_interp=True)
CHAINS = {
    "streamed": [SOFTMAX, BACK, ARGMAX],
    "filtered": [SOFTMAX, BACK, ARGMAX, LARGEST],
    "filtered first": [ARGMAX, LARGEST, NEAREST],
    "one filtered": [ARGMAX, NEAREST, LARGEST | {"applied_labels": [2]}],
    "holes filled": [ARGMAX, step("FillHolesd"), NEAREST],
    "merged": [
        ARGMAX,
        step("MapLabelValued", orig_labels=[2], target_labels=[1]),
        NEAREST,
        LARGEST,
    ],
    "regions": [SIGMOID, BACK, step("AsDiscreted", threshold=0.3)],
}
balls = st.tuples(st.tuples(*(st.integers(0, n) for n in SHAPE)), st.integers(4, 11))


def with_chain(spec, name, **inferer):
    labels = {
        "merged": (Label(value=1, name="a"),),
        "regions": tuple(Label(value=1, name=n, channel=c) for c, n in enumerate("tab")),
    }
    return changed(
        spec,
        inferer=spec.inferer | inferer,
        postprocessing=CHAINS[name],
        labels=labels.get(name, spec.labels),
        keep_largest=any("Largest" in s["_target_"] for s in CHAINS[name]),
    )


@seeded
@given(
    of_a=st.lists(balls, max_size=3),
    of_b=st.lists(balls, max_size=2),
    chain=st.sampled_from(sorted(CHAINS)),
    overlap=st.sampled_from([0.25, 0.5]),
    mode=st.sampled_from(["constant", "gaussian"]),
    spacing=st.sampled_from([(1.5, 1.5, 2), (-0.9, 1.1, 5.1)]),
    export=st.sampled_from([None, LOCAL]),
    cramped=st.booleans(),
)
def test_the_mask_is_exact_modes(
    three_classes, of_a, of_b, chain, overlap, mode, spacing, export, cramped
):
    spec = with_chain(three_classes, chain, roi_size=[24, 24, 24], overlap=overlap, mode=mode)
    scan = scene(*[(A, *ball) for ball in of_a], *[(B, *ball) for ball in of_b])
    with pytest.MonkeyPatch.context() as patch:
        if cramped:  # as with a hundred classes
            patch.setattr(blend, "SLAB_BYTES", 1)
            patch.setattr(window_cache, "WINDOW_CACHE_BYTES", 0)
        both(spec, scan, export=export, affine=np.diag([*spacing, 1]), labels=["a"])


@pytest.mark.parametrize("export", [None, LOCAL], ids=["any network", "a local network"])
@pytest.mark.parametrize("chain", CHAINS)
def test_a_few_windows_give_monais_own_mask(three_classes, chain, export):
    spec, scan = with_chain(three_classes, chain), scene((A, (20, 20, 20), 9), (B, (34, 20, 20), 8))
    wanted = ["a", "b"] if chain == "regions" else None
    result, share = both(spec, scan, export=export, labels=wanted)
    expected = by_monai(spec, scan, AFFINE, by_value)
    assert result.mask.any() and share < 0.6
    assert torch.equal(result.mask[bool(wanted) :], expected[bool(wanted) :])


def test_progress_does_not_end_with_the_scout(three_classes):
    scan, follower = scene((A, (20, 20, 20), 8)), Follower()
    result = segment(three_classes, scan, AFFINE, by_value, LOCAL, None, follower, mode="focused")
    done, total = follower.progress[0]
    assert result.windows["scout"] and done / total < 0.5


def test_one_label_costs_less_than_both(three_classes):
    scan = scene((A, (14, 14, 14), 8), (B, (50, 44, 36), 14))
    shares = [both(three_classes, scan, export=LOCAL, labels=n)[1] for n in (["a"], ["a", "b"])]
    assert shares[0] < 0.2 and shares[0] < shares[1] / 3


def test_the_windows_follow_a_structure_past_what_the_scout_saw(three_classes):
    scan = scene((A, (14, 30, 30), 12))
    scan[0, 14:, 30, 30] = scan[0, 14, 30, 30]  # a thread, which a smaller scale loses
    result, share = both(three_classes, scan, export=LOCAL, labels=["a"], keep_largest=True)
    assert result.mask[0, -1, 30, 30] and share < 0.7


def test_a_rival_that_the_scout_underrates_is_measured_too(three_classes):
    def biased(batch):  # the scout sees half of what lies at the far end
        scores = by_value(batch)
        if batch.shape[2] > 16:
            scores[:, 1, -batch.shape[2] // 5 :] = -100
        return scores

    scan = scene((A, (14, 14, 14), 9), (A, (57, 44, 40), 9.3))
    result, _ = both(three_classes, scan, biased, LOCAL, labels=["a"], keep_largest=True)
    assert result.mask[0, 57, 44, 40] and not result.mask[0, 14, 14, 14]


@pytest.mark.parametrize(
    "scouts",
    [
        lambda scores: scores + torch.tensor([999, 0, 0]).view(3, 1, 1, 1),
        lambda scores: scores / 100,
        lambda scores: scores.flip(2),
        lambda scores: scores.roll(4, 2),
    ],
    ids=["nothing", "in doubt", "elsewhere", "beside it"],
)
def test_a_scout_that_is_not_borne_out_gives_way_to_all_windows(three_classes, scouts):
    def network(batch):
        return scouts(by_value(batch)) if batch.shape[2] > 16 else by_value(batch)

    scan = scene((A, (14, 30, 30), 9))
    result, share = both(three_classes, scan, network, LOCAL, labels=["a"], keep_largest=True)
    assert result.mask.any() and share == 1


@pytest.mark.parametrize("export", [None, LOCAL])
def test_many_small_parts_that_lie_close_do_not_count_as_one(three_classes, export):
    scan = scene((A, (60, 52, 44), 7))
    for corner in itertools.product((2, 12, 22), repeat=3):
        scan[(0, *(slice(n, n + 9) for n in corner))] = scan[0, 60, 52, 44]
    result, _ = both(three_classes, scan, export=export, labels=["a"], keep_largest=True)
    assert result.mask[0, 60, 52, 44]


def test_a_label_that_wins_only_by_a_saturated_sigmoid_is_kept(three_classes):
    def network(batch):
        scores = by_value(batch).clamp(max=10) * 4
        scores[:, 1] = scores[:, 1].maximum(scores[:, 2] - 15)
        return scores

    spec = changed(three_classes, postprocessing=[SIGMOID, ARGMAX, NEAREST])
    scan = scene((A, (14, 14, 14), 8), (B, (56, 48, 42), 9))
    assert both(spec, scan, network, labels=["a"])[0].mask[0, 56, 48, 42]


def test_without_held_scores_it_runs_at_most_twice_the_windows(three_classes, monkeypatch):
    monkeypatch.setattr(window_cache, "WINDOW_CACHE_BYTES", 0)
    scan = scene((A, (14, 14, 14), 13))
    value = scan[0, 14, 14, 14]
    scan[0, 14:64, 14, 14] = scan[0, 63, 14:56, 14] = scan[0, 63, 55, 14:50] = value
    scan[0, 6:64, 55, 49] = value  # a long thread, which each round follows a little further
    result, _ = both(three_classes, scan, export=LOCAL, labels=["a"], keep_largest=True)
    total = sum(segment(three_classes, scan, AFFINE, by_value).windows.values())
    assert result.mask[0, 6, 55, 49] and total < result.windows["run"] <= 2 * total


@pytest.mark.parametrize(
    "moving",
    [("Spacingd", {"pixdim": [2, 2, 2], "mode": 3}), ("Zoomd", {"zoom": 2, "mode": ["bicubic"]})],
)
def test_a_cubic_way_back_rules_it_out(three_classes, moving):
    before = [{"_target_": moving[0], "keys": "image", **moving[1]}]
    for chain, offered in (([BACK, ARGMAX], False), ([ARGMAX, NEAREST], True)):
        spec = changed(three_classes, preprocessing=before, postprocessing=chain)
        assert ("focused" in compile_plan(spec).modes) == offered


def test_no_window_runs_twice_and_the_report_counts_them(three_classes):
    given = []

    def network(batch):
        given.extend(batch)
        return by_value(batch)

    scan = scene((A, (14, 30, 30), 9)) + torch.rand(SHAPE)  # so that no two windows are alike
    scan[0, 0, 0, 0] = -57
    total = segment(three_classes, scan, AFFINE, by_value).windows["run"]
    windows = segment(three_classes, scan, AFFINE, network, mode="focused", labels=["a"]).windows
    assert len({window.numpy().tobytes() for window in given}) == len(given)
    assert windows == {"run": len(given), "skipped": total - len(given), "scout": 0}
    assert len(given) < total / 2


def test_a_part_that_is_removed_unmeasured_is_still_reported(three_classes):
    scan = scene((A, (18, 18, 18), 16), (A, (60, 52, 46), 6))
    request = {"labels": ["a"], "keep_largest": True}
    exact = segment(three_classes, scan, AFFINE, by_value, **request)
    result, share = both(three_classes, scan, export=LOCAL, **request)
    assert "removed_components" in warned(result) and share < 0.5
    assert result.labels[0]["removed_ml"] == pytest.approx(exact.labels[0]["removed_ml"], rel=0.25)


@pytest.mark.parametrize(
    "chain",
    [
        [step("GaussianSmoothd", sigma=1), ARGMAX, NEAREST],
        [SOFTMAX, step("AsDiscreted", threshold=0.2), ARGMAX, NEAREST],
    ],
)
def test_a_chain_that_cannot_be_followed_runs_all_windows_and_says_so(three_classes, chain):
    spec = changed(three_classes, postprocessing=chain)
    result = segment(spec, scene((A, (14, 30, 30), 9)), AFFINE, by_value, mode="focused")
    assert compile_plan(spec).modes == ("exact",)
    assert result.mode == "exact" and "focused_unavailable" in warned(result)


@pytest.mark.parametrize("case", ["none", "tiny", "cut", "usual"])
@pytest.mark.slow
def test_phantoms_with_the_demo_network(spec, export, network, case):
    shape, centre = (120, 95, 40), {"none": 330, "cut": 125}.get(case, 0)
    affine = centred_affine(shape, (3.2, 3.3, 5), (0, 0, centre))
    phantom = make_phantom(7, shape, affine, 0.3 if case == "tiny" else 1)
    result, share = both(spec, phantom.voxels, network, export, affine)
    assert bool(phantom.spleen.any()) == (case != "none")
    assert case != "usual" or (result.mask.any() and share < 0.6)
