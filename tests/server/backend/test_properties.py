"""Seeded random requests and pipelines: each works, or is refused for a stated cause."""

import contextlib
import json

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from tritonclient.utils import InferenceServerException

from monai_triton import ScanError
from monai_triton.core.contract import Limits
from monai_triton_server.engine.rehearsal import rehearse
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.stored import PipelineSpec, SpecError
from tests.server.backend.test_contract import infer
from tests.support.engine import segment
from tests.support.strategies import affines

# Spacings of centimetres are valid but slow, so the wild values are tiny, huge or no numbers.
wild = st.sampled_from([0.0, 1.0, -1.0, 2.5, 1e-3, 1e-9, 1e-300, 1e6, 1e300, np.nan, np.inf])
scalars = st.one_of(
    st.booleans(),
    st.integers(-2, 40),
    st.sampled_from(["exact", "fast", "focused", "true", "", "RAS", "é"]),
)


@st.composite
def wild_affines(draw):
    affine = draw(affines())
    for _ in range(draw(st.integers(0, 3))):
        affine[draw(st.integers(0, 3)), draw(st.integers(0, 3))] = draw(wild)
    return affine


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(
    voxels=arrays(
        np.float32,
        st.tuples(*[st.integers(1, 12)] * 3),
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
    ),
    affine=st.one_of(st.none(), wild_affines(), arrays(np.float64, (4, 4), elements=wild)),
    parameters=st.dictionaries(
        st.sampled_from(["mode", "keep_largest", "other"]), scalars, max_size=1
    ),
)
def test_no_request_gets_an_internal_error(server, voxels, affine, parameters):
    try:
        mask, _, report = infer(
            server.grpc_url, voxels, affine, ("MASK", "CONTOUR", "REPORT"), **parameters
        )
    except InferenceServerException as error:
        assert error.status() == "StatusCode.INVALID_ARGUMENT", error
    else:
        assert mask.shape == (1, 1, *voxels.shape)
        json.dumps(report, allow_nan=False)


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.data())
def test_a_damaged_pipeline_json_fails_the_load_or_works(spec, data):
    content = json.loads(spec.dumps())
    content["inferer"]["roi_size"] = [8, 8, 8]
    parent, key = data.draw(st.sampled_from(list(places(content))))
    value = data.draw(
        st.one_of(
            st.just(...), st.none(), scalars, wild, st.lists(scalars, max_size=3), st.just({})
        )
    )
    if value is ...:
        del parent[key]
    else:
        parent[key] = value
    try:
        damaged = PipelineSpec.parse(json.dumps(content), "pipeline.json")
        rehearse(compile_plan(damaged), torch.device("cpu"))
    except SpecError:
        return
    scan = torch.linspace(-200, 200, 990).view(1, 9, 10, 11)
    with contextlib.suppress(ScanError):
        result = segment(
            damaged,
            scan,
            np.diag([-2, 2.2, 3, 1]),
            lambda w: w.expand(-1, damaged.network.out_channels, -1, -1, -1),
            limits=Limits(max_resampled_voxels=10**5),
        )
        assert result.mask.shape[1:] == scan.shape[1:]
