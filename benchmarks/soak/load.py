"""Many clients at once, with mixed sizes, transports and bad requests."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.http
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.memory import Peak, private_bytes, shm_bytes
from benchmarks.serve import Serve
from benchmarks.soak import require
from benchmarks.tables import gigabytes, table
from monai_triton import Client
from monai_triton.core.report import MODES, Mode
from monai_triton_server.demo.phantom import Phantom, centred_affine, make_phantom
from monai_triton_server.engine.mask.agreement import dice

_CLIENTS = 8
_PHASES = 5
_BAD_SHARE, _LARGE_SHARE = 0.15, 0.03
# The last phase's peak may be this many times the highest of the first three. Triton's own swings
# with the large scans that happen to wait in it together, which would hide a leak in a sum.
_LEVELS = {"The models' processes": 1.1, "/dev/shm": 1.1, "`tritonserver`": 1.5}
_ENOUGH_TO_LEVEL = 500
_EVERY_S = 0.05

_CUBE = np.zeros((24, 24, 24), np.float32)
# By the words that the error must hold: voxels, affine and parameters.
_BAD: dict[str, tuple[NDArray[Any], NDArray[Any], dict[str, str]]] = {
    "NaN": (_CUBE + np.nan, np.eye(4), {}),
    "singular": (_CUBE, np.diag([1.0, 1, 0, 1]), {}),
    "2-D": (_CUBE[:, :, :1], np.eye(4), {}),
    "max_resampled_voxels": (_CUBE, np.diag([2000.0, 2000, 2000, 1]), {}),
    "mode must be": (_CUBE, np.eye(4), {"mode": "quick"}),
}


@dataclass(frozen=True)
class _Case:
    phantom: Phantom
    masks: dict[Mode, NDArray[Any]]  # by mode, from a server that had nothing else to do

    @classmethod
    def of(cls, phantom: Phantom, client: Client) -> "_Case":
        masks = {
            m: client.segment(phantom.voxels, affine=phantom.affine, mode=m).mask for m in MODES
        }
        require(min(dice(m, phantom.spleen) for m in masks.values()) > 0.9, "the spleen is found")
        return cls(phantom, masks)


def _phantoms() -> list[Phantom]:
    """Pairs of one shape, so that a swapped mask would fit. The last pair is the large one."""
    grids = [
        ((60 + 9 * n, 50 + 6 * n, 36 + 4 * n), np.array((140, 140, 160)), (-85, -28, 20))
        for n in range(6)
    ]
    grids.append(((512, 512, 100), np.array((400, 400, 250)), (0, 0, 0)))
    return [
        make_phantom(seed, shape, centred_affine(shape, extent_mm / shape, centre_mm))
        for seed, (shape, extent_mm, centre_mm) in enumerate(g for g in grids for _ in range(2))
    ]


def _refusal(url: str, cause: str) -> str:
    """By plain tritonclient, since ours would refuse most of these before sending them."""
    scheme, address = url.split("://")
    codec, (voxels, affine, parameters) = getattr(tritonclient, scheme), _BAD[cause]
    inputs = [
        codec.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in (("INPUT0", voxels[None]), ("AFFINE", affine[None]))
    ]
    patience = {"network_timeout": 600} if scheme == "http" else {}
    with codec.InferenceServerClient(address, **patience) as client:
        try:
            client.infer("spleen_seg", inputs, parameters=parameters)
        except InferenceServerException as error:
            return f"{error.status()} {error.message()}"
    return "an answer"


def _work(
    client: Client, url: str, cases: list[_Case], seed: int, count: int, *, first: bool
) -> Counter[str]:
    draw, done = random.Random(seed), Counter[str]()
    for index in range(count):
        # Every client starts with a large scan, so that its region has its full size from then on.
        luck = 0 if first and index == 0 else draw.random()
        if luck > 1 - _BAD_SHARE:
            said = _refusal(url, cause := draw.choice(list(_BAD)))
            invalid = said.startswith(("400", "StatusCode.INVALID_ARGUMENT"))
            require(invalid and cause in said, f"a bad request gets its cause, {cause}: {said}")
            done["bad"] += 1
            continue
        case, mode = (
            draw.choice(cases[-2:] if luck < _LARGE_SHARE else cases[:-2]),
            draw.choice(MODES),
        )
        result = client.segment(case.phantom.voxels, affine=case.phantom.affine, mode=mode)
        require(np.array_equal(result.mask, case.masks[mode]), "a request gets its own scan's mask")
        done["large" if luck < _LARGE_SHARE else "small"] += 1
    return done


def load(server: Serve, requests: int) -> str:
    """Many clients at once: each must get its own mask, and memory must not grow."""
    with Client(server.grpc_url) as client:
        cases = [_Case.of(phantom, client) for phantom in _phantoms()]
    ways = list(itertools.product((server.grpc_url, server.http_url), ("shm", "wire")))
    triton = server.child("tritonserver")
    models = [process for process in server.family() if process != triton]
    rows, peaks, done, started = [], [], Counter[str](), time.monotonic()
    with ExitStack() as stack, ThreadPoolExecutor(_CLIENTS) as pool:
        clients = [
            (stack.enter_context(Client(url, transport=transport)), url)
            for url, transport in itertools.islice(itertools.cycle(ways), _CLIENTS)
        ]
        count = max(requests // (_PHASES * _CLIENTS), 1)
        for phase in range(_PHASES):
            with (
                Peak(lambda: private_bytes(models), _EVERY_S) as of_models,
                Peak(shm_bytes, _EVERY_S) as of_shm,
                Peak(lambda: private_bytes([triton]), _EVERY_S) as of_triton,
            ):
                jobs = [
                    pool.submit(_work, *pair, cases, phase * _CLIENTS + n, count, first=phase == 0)
                    for n, pair in enumerate(clients)
                ]
                done = sum((job.result() for job in jobs), done)
            peaks.append((of_models.peak, of_shm.peak, of_triton.peak))
            rows.append([f"{done.total():,}", *map(gigabytes, peaks[-1])])
    summary = (
        f"{done.total():,} requests from {_CLIENTS} clients in {time.monotonic() - started:.0f} s: "
        f"{done['small']} small scans and {done['large']} of 512 x 512 x 100 got their own masks, "
        f"and {done['bad']} bad requests their causes."
    )
    text = f"{summary}\n\n{table(['Up to request', *_LEVELS], rows)}"
    level = np.all(peaks[-1] <= np.max(peaks[:3], axis=0) * list(_LEVELS.values()))
    require(level or requests < _ENOUGH_TO_LEVEL, f"memory levels off\n{text}")
    return text
