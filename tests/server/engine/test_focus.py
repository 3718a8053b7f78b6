"""Focused mode, against the mask that MONAI makes from all its windows."""

import gc
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton_server.demo.phantom import centred_affine, make_phantom
from monai_triton_server.engine.segment import ScanRequest, Segmenter
from monai_triton_server.engine.tiling import blend, window_cache
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.estimate import needed_bytes
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.stored import Export, Label, StoredPart
from tests.support.engine import CPU, Follower, by_monai, changed, segment, warned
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
    scan = scene((B, (14, 14, 14), 8), (A, (50, 44, 36), 14))
    request = {"export": LOCAL, "keep_largest": True}
    shares = [both(three_classes, scan, labels=n, **request)[1] for n in (["b"], ["a", "b"])]
    assert shares[0] < 0.25 and shares[0] < shares[1] / 2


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


def spoiling_the_coarse_pass(spoil):
    """A network that errs on the reduced image, and the voxels that it has been given in each call."""
    given = []

    def network(batch):
        given.append(batch.numel())
        is_reduced = 16 < batch.shape[2] < SHAPE[0]
        return spoil(by_value(batch)) if is_reduced else by_value(batch)

    return network, given


BLIND = torch.tensor([999, 0, 0]).view(3, 1, 1, 1)


@pytest.mark.parametrize(
    "spoil",
    [BLIND.add, lambda scores: scores.flip(2), lambda scores: scores.roll(6, 2)],
    ids=["nothing", "elsewhere", "beside it"],
)
def test_a_poor_coarse_pass_costs_a_better_look_and_not_all_windows(three_classes, spoil):
    network, _ = spoiling_the_coarse_pass(spoil)
    scan = scene((A, (14, 30, 30), 9))
    result, share = both(three_classes, scan, network, LOCAL, labels=["a"], keep_largest=True)
    assert result.mask.any() and result.windows["scout"] and share < 0.65


def test_a_small_part_that_the_coarse_pass_saw_does_not_hide_a_larger_one(three_classes):
    def near_end_only(scores):
        scores[:, 1, scores.shape[2] // 2 :] = -100
        return scores

    spec = changed(three_classes, inferer=three_classes.inferer | {"roi_size": [16, 48, 48]})
    scan = scene((A, (12, 12, 12), 4.5), (A, (56, 44, 40), 7))
    network, _ = spoiling_the_coarse_pass(near_end_only)
    result, _ = both(spec, scan, network, LOCAL, labels=["a"], keep_largest=True)
    assert result.windows["scout"] and result.mask[0, 56, 44, 40]


@pytest.mark.parametrize("shape", [SHAPE, (72, 64, 9), (24, 24, 16), (16, 16, 16)])
@pytest.mark.parametrize("export", [None, LOCAL])
def test_a_scan_without_the_organ_costs_little_more_than_in_exact_mode(
    three_classes, shape, export
):
    costs = []
    for mode in ("exact", "focused"):
        network, given = spoiling_the_coarse_pass(lambda scores: scores)
        request = {"mode": mode, "labels": ["a"], "keep_largest": True}
        segment(three_classes, scene(shape=shape), AFFINE, network, export, **request)
        costs.append(sum(given))
    assert costs[0] <= costs[1] <= 1.08 * costs[0]


def test_a_rival_that_one_window_made_up_is_not_settled(spec):
    """Its windows' first rows hold a part wherever the scan has a certain mark."""

    def network(batch):
        lead = 10 - 100 * (batch - A).abs().clamp(max=0.2)
        lead[:, :, :8] += 13 * (batch[:, :, :8] > 0.8)
        return torch.cat([torch.zeros_like(lead), lead], 1)

    spec = changed(spec, inferer=spec.inferer | {"roi_size": [16, 16, 16]})
    plain, marked = (scene((A, (12, 12, 12), 7), *more) for more in ((), [(B, (52, 44, 36), 9)]))
    runs = [both(spec, scan, network)[0].windows["run"] for scan in (plain, marked)]
    assert runs[1] - runs[0] < 40  # of the 64 and more that the mark lies in


def in_parts(spec, classes):
    """Two networks of whole organs with nnU-Net's windows, as TotalSegmentator has five."""
    values = [(0, *range(1 + n * (classes - 1), 1 + (n + 1) * (classes - 1))) for n in range(2)]
    return changed(
        spec,
        inferer={"_target_": "EvenWindows", "roi_size": [20, 20, 20], "step": 0.8},
        network=changed(spec.network, out_channels=classes, folds=2),
        postprocessing=[ARGMAX, NEAREST],
        labels=tuple(Label(value=n, name=f"l{n}") for n in range(1, 2 * classes - 1)),
        keep_largest=False,
        parts=tuple(StoredPart(preprocessing=(), values=v, reduced_scout=True) for v in values),
    )


@pytest.mark.parametrize("cached", [0, 2**30], ids=["no room for scores", "room"])
@pytest.mark.parametrize("case", ["usual", "a thread", "a part that only the full scale shows"])
def test_with_all_labels_each_network_skips_the_windows_without_its_own(
    spec, monkeypatch, cached, case
):
    monkeypatch.setattr(window_cache, "WINDOW_CACHE_BYTES", cached)
    levels = torch.linspace(0.2, 1, 20).view(2, 10)

    def network_of(own):
        def network(batch):
            scores = torch.cat([5 - 600 * (batch - level).abs() for level in own], 1)
            scores = scores.clamp(min=-9) + torch.linspace(-1, 1, batch.shape[-1])
            return torch.cat([torch.zeros_like(batch), scores], 1)

        return network

    organs = [(levels[0, n], (10 + 5 * n, 14, 12), 3 if n % 3 else 6) for n in range(10)]
    organs += [(levels[1, n], (62, 50, 12 + 4 * n), 2.5 if n % 3 else 6) for n in range(10)]
    scan = scene(*organs, shape=(90, 80, 72))
    if case == "a thread":  # which a smaller scale loses
        scan[0, 10, 14:60, 13] = scan[0, 10, 14, 12]
    elif case != "usual":  # one in a window that runs anyway gives the other away
        scan[0, 4:13, 31, 1:9] = scan[0, 4:13, 76, 60:69] = scan[0, 10, 14, 12]
    segmenter = Segmenter(compile_plan(in_parts(spec, 11)), CPU)
    exact, focused = (
        segmenter(ScanRequest(scan, AFFINE, mode), [*map(network_of, levels)])
        for mode in ("exact", "focused")
    )
    assert len(exact.mask.unique()) == 21 and torch.equal(focused.mask, exact.mask)
    cost = focused.windows["run"] + focused.windows["scout"]
    assert cost < (0.65 if case in ("usual", "a thread") else 1.3) * exact.windows["run"]


class Held(TorchDispatchMode):
    """The most bytes that tensors have held at one time."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.nbytes > 2**16:
            storage = result.untyped_storage()
            self.storages[storage.data_ptr()] = StorageWeakRef(storage), storage.nbytes()
            self.peak = max(self.peak, sum(n for s, n in self.storages.values() if not s.expired()))
        return result


@pytest.mark.parametrize("mode", ["focused", "fast"])
def test_the_memory_estimate_counts_what_the_mode_holds(three_classes, mode):
    spec = changed(three_classes, inferer=three_classes.inferer | {"roi_size": [32, 32, 32]})
    scan, peaks = scene((A, (36, 32, 28), 14)), []
    for each in ("exact", mode):
        with Held() as held:
            segment(spec, scan, AFFINE, by_value, LOCAL, mode=each, labels=["a"])
        peaks.append(held.peak)
    plan, grid = compile_plan(spec, LOCAL), Grid(SHAPE, AFFINE)
    needed = [needed_bytes(plan, grid, mode=each) for each in ("exact", mode)]
    assert 0 < peaks[1] - peaks[0] <= needed[1] - needed[0]
    with pytest.raises(ScanError, match="exact mode needs less"):
        segment(spec, scan, AFFINE, None, LOCAL, Limits(max_memory_bytes=needed[0]), mode=mode)


@pytest.mark.parametrize(
    ("balls", "faint", "reason"),
    [
        ([(A, (14, 14, 14), 9), (A, (56, 44, 40), 8.5)], 1, "two parts"),
        ([(A, (14, 14, 14), 1.5)], 1, "a small part"),
        ([(A, (24, 24, 24), 18), (B, (60, 52, 44), 4)], 0, "nearly lost"),
    ],
)
def test_fast_mode_gives_way_where_it_could_lose_an_organ(three_classes, balls, faint, reason):
    def network(batch):
        scores = by_value(batch)
        if not faint and batch.shape[2] > 16:  # in a large tile, b just fails to win
            scores[:, 2] = scores[:, 2].minimum(scores[:, :2].amax(1) - 0.5)
        return scores

    scan, request = scene(*balls), {"keep_largest": bool(faint), "labels": ["a", "b"][: 2 - faint]}
    fast = segment(three_classes, scan, AFFINE, network, LOCAL, mode="fast", **request)
    assert any(reason in warning["message"] for warning in fast.warnings)
    assert torch.equal(fast.mask, segment(three_classes, scan, AFFINE, network, **request).mask)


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


def test_without_cached_scores_the_cost_of_many_rounds_is_limited(three_classes, monkeypatch):
    monkeypatch.setattr(window_cache, "WINDOW_CACHE_BYTES", 0)
    scan = scene((A, (14, 14, 14), 13))
    value = scan[0, 14, 14, 14]
    scan[0, 14:64, 14, 14] = scan[0, 63, 14:56, 14] = scan[0, 63, 55, 14:50] = value
    scan[0, 6:64, 55, 49] = value  # a long thread, which each round follows a little further
    result, _ = both(three_classes, scan, export=LOCAL, labels=["a"], keep_largest=True)
    total = sum(segment(three_classes, scan, AFFINE, by_value).windows.values())
    assert result.mask[0, 6, 55, 49] and total < result.windows["run"] <= 2.5 * total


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
    assert result.labels[0]["removed_ml"] == pytest.approx(exact.labels[0]["removed_ml"], rel=0.35)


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


@pytest.mark.parametrize("mode", ["exact", "focused", "fast"])
def test_no_tensor_of_a_run_waits_for_the_garbage_collector(three_classes, mode):
    spec = with_chain(three_classes, "streamed", roi_size=[24, 24, 24])
    scan, request = scene((A, (20, 20, 20), 12)), {"mode": mode, "keep_largest": True}
    segment(spec, scan, AFFINE, by_value, LOCAL, **request)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        assert segment(spec, scan, AFFINE, by_value, LOCAL, **request).mask.any()
        gc.collect()
        assert not [found.shape for found in gc.garbage if isinstance(found, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
