"""Checkpoints as trainers write them."""

import argparse
import collections
import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.networks.nets import UNet

from monai_triton import MonaiTritonError
from monai_triton_server.sources.checkpoints import find_weights, read_checkpoint


def unet(channels=(4, 8), units=1):
    return UNet(3, 1, 2, channels, (2,), num_res_units=units, norm="batch")


STATE, OTHER = unet().state_dict(), unet().state_dict()


def prefixed(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


class Settings(dict):
    """As Lightning's AttributeDict."""


class RunsCode:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def found(checkpoint, tmp_path, key=None, network=None, **saving):
    torch.save(checkpoint, tmp_path / "w.pt", **saving)
    return find_weights(read_checkpoint(tmp_path / "w.pt"), network or unet(), key, "w.pt")


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


AS_TRAINERS_WRITE = {
    "bare": STATE,
    "any key": {"my_net": STATE, "optimizer": torch.optim.Adam(unet().parameters()).state_dict()},
    "nested": {"run": {"nets": [STATE]}},
    "DataParallel": torch.nn.DataParallel(torch.nn.Identity()).state_dict() | prefixed("module."),
    "compiled and parallel": {"model": prefixed("_orig_mod.module.")},
    "compiled inside": {n.replace("model.1.", "model.1._orig_mod."): t for n, t in STATE.items()},
    "Lightning": {"state_dict": prefixed("model.") | {"loss.class_weight": torch.ones(2)}},
    "Lightning, compiled": {"state_dict": prefixed("net._orig_mod."), "hparams": Settings(lr=1)},
    "averaged": prefixed("module.") | {"n_averaged": torch.tensor(3)},
    "NumPy": {"net": STATE, "dice": np.float64(0.9), "each": np.ones(3, "f"), "at": np.int32(3)},
    "objects": {"net": STATE, "args": argparse.Namespace(out=Path("x")), "seen": {1, 2}},
    "history": {"net": STATE, "losses": collections.defaultdict(list, train=[0.5])},
    "callables": {
        "net": STATE,
        "make": functools.partial(max, 1),
        "last": collections.deque([1, 2]),
    },
    "twice the same": {"best": STATE, "last": STATE},
}


@pytest.mark.parametrize("kind", AS_TRAINERS_WRITE)
def test_the_weights_are_found(tmp_path, kind):
    assert same(found(AS_TRAINERS_WRITE[kind], tmp_path).state, STATE)


def test_the_format_before_torch_1_6_is_read(tmp_path):
    old = found(AS_TRAINERS_WRITE["NumPy"], tmp_path, _use_new_zipfile_serialization=False)
    assert same(old.state, STATE)


@pytest.mark.parametrize(
    ("checkpoint", "key"),
    [
        ({"model": OTHER, "ema": STATE}, "ema"),
        ({"state_dict": prefixed("net.", OTHER) | prefixed("teacher.")}, "state_dict/teacher"),
    ],
)
def test_of_several_sets_that_fit_none_is_guessed(tmp_path, checkpoint, key):
    with pytest.raises(MonaiTritonError, match=f"several sets.*{key}.*--weights-key"):
        found(checkpoint, tmp_path)
    assert same(found(checkpoint, tmp_path, key).state, STATE)
    with pytest.raises(MonaiTritonError, match=f"did you mean {key}"):
        found(checkpoint, tmp_path, key + "x")


@pytest.mark.parametrize(
    ("checkpoint", "cause"),
    [
        (
            {"net": unet((4, 16)).state_dict()},
            r"under net .* is \[16, 4, 3, 3, 3\], and the network's \[8",
        ),
        (unet(units=2).state_dict(), "the network lacks model.0.conv.unit1"),
        (unet(units=0).state_dict(), "they lack model.0.conv.unit0"),
        (unet(), "whole pickled network"),
        ({"epoch": 3}, "holds no weights"),
    ],
)
def test_weights_that_do_not_fit_get_their_cause(tmp_path, checkpoint, cause):
    with pytest.raises(MonaiTritonError, match=cause):
        found(checkpoint, tmp_path)


def test_nothing_in_a_checkpoint_is_run(tmp_path):
    assert same(found({"net": STATE, "x": RunsCode(tmp_path / "ran")}, tmp_path).state, STATE)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(MonaiTritonError, match="cannot be loaded safely") as refusal:
        found({"net": STATE, "x": os.getcwd}, tmp_path)
    assert "\x1b" not in str(refusal.value) and "weights_only" not in str(refusal.value)
