"""Read a checkpoint without running anything in it, and find a network's weights there."""

import codecs
import contextlib
import copy
import difflib
import io
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.serialization import get_unsafe_globals_in_checkpoint, load, safe_globals

from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.summary import some
from monai_triton_server.messages import explained
from monai_triton_server.sources.earlier_monai import UNUSED_LAYERS

State = dict[str, torch.Tensor]
# Gives a network's scores for an input that is always the same, or None if the network fails.
ScoresOf = Callable[[nn.Module], torch.Tensor | None]
# What pickle needs for NumPy's numbers and arrays, under their names in NumPy 1 and 2.
NUMPY_GLOBALS: dict[str, Any] = {
    **{
        f"numpy.{core}.multiarray.{make.__name__}": make
        for core in ("core", "_core")
        for make in (np.float64().__reduce__()[0], np.empty(0).__reduce__()[0])
        if callable(make)
    },
    **{f"numpy.dtypes.{type(np.dtype(c)).__name__}": type(np.dtype(c)) for c in "?bBhHiIlLefdUSO"},
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
}
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # of DataParallel and torch.compile
_DEEPEST = 4


class _Inert:
    """Stands in for any class or function that `weights_only` does not allow, and keeps its items."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _Opaque:
    """Stands in for a class whose state is no dictionary, and keeps nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


_STAND_INS = {"functools.partial": _Opaque, "collections.deque": lambda *_: []}


@dataclass(frozen=True)
class WeightSet:
    """One set of weights in a checkpoint. `key` leads to it, such as `state_dict/model`."""

    key: str
    state: State
    notes: tuple[str, ...] = ()  # of layers that only the checkpoint or only the network has


def names_in_zip(file: Path) -> set[str]:
    """Return the names of a zip's entries, without their folders. Torch's own files are zips too."""
    if not zipfile.is_zipfile(file):
        return set()
    with zipfile.ZipFile(file) as archive:
        return {PurePosixPath(name).name for name in archive.namelist()}


def is_torchscript(file: Path) -> bool:
    """Whether the file holds a whole network, and not only weights."""
    return "constants.pkl" in names_in_zip(file)


def foreign_globals(file: Path) -> list[str]:
    """Return the classes and functions that a checkpoint names, and that torch would refuse."""
    with contextlib.suppress(ValueError, pickle.UnpicklingError):  # the format before torch 1.6
        return get_unsafe_globals_in_checkpoint(file)
    return []


def read_checkpoint(file: Path) -> Any:
    """Return a checkpoint's content. Objects that are not torch's or NumPy's become dictionaries."""
    with explained(f"the weights {file.name} cannot be read"):
        allowed = {n: _STAND_INS.get(n, _Inert) for n in foreign_globals(file)} | NUMPY_GLOBALS
        try:
            with safe_globals([(value, name) for name, value in allowed.items()]):
                return load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, TypeError) as error:
            # Torch's own message would advise turning the protection off.
            raise MonaiTritonError(
                f"the weights {file.name} cannot be read: they are no checkpoint, or hold objects "
                "that cannot be loaded safely. Save network.state_dict() alone, by torch.save with its defaults."
            ) from error


def read_pickle(content: bytes, functions: Collection[str] = ()) -> Any:
    """Read a pickle of plain and NumPy values. Each of the dotted `functions` comes as its name.

    A pickle that names any other class or function is refused.
    """
    allowed = NUMPY_GLOBALS | {"_codecs.encode": codecs.encode}  # protocol 2 stores bytes by that

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (dotted := f"{module}.{name}") in functions:
                return name
            if dotted not in allowed:
                raise pickle.UnpicklingError(f"it names {dotted}, which is not run")
            return allowed[dotted]

    return Unpickler(io.BytesIO(content)).load()


def find_weights(
    checkpoint: Any, network: nn.Module, key: str | None, name: str, run: ScoresOf | None = None
) -> WeightSet:
    """Return the one set of weights, at or under `key`, that fits. Errors call the file `name`.

    With a way to `run` the network, the weights may lack layers that the scores do not depend on.
    """
    wanted = _bare_state(network)
    sets = [found for state in _states(checkpoint, "") for found in _by_prefix(state, wanted)]
    if not sets:
        raise MonaiTritonError(
            f"{name} holds no weights. If it is a whole pickled network, save its state_dict() "
            "with torch.save, or the network with torch.jit.save."
        )
    sets = [_mended(found, network, run) for found in sets] if run else sets
    if key is not None:
        under = [s for s in sets if s.key == key or s.key.startswith(f"{key}/")]
        keys = sorted({s.key for s in sets if s.key and not _misfit(s.state, wanted)})
        if not (sets := under):
            close = difflib.get_close_matches(key, keys, 1, 0)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise MonaiTritonError(f"{name} has no weights under {key}{hint}")
    fitting = [found for found in sets if not _misfit(found.state, wanted)]
    if not fitting:
        nearest = max(sets, key=lambda found: len(wanted.keys() & found.state.keys()))
        under_key = f" under {nearest.key}" if nearest.key else ""
        raise MonaiTritonError(
            f"the weights{under_key} in {name} do not fit the network: "
            + str(_misfit(nearest.state, wanted))
        )
    first = next((found for found in fitting if found.key == key), fitting[0])
    pairs = ((first.state[n], t) for s in fitting for n, t in s.state.items() if n in first.state)
    if first.key != key and any(differ(*pair) for pair in pairs):
        raise MonaiTritonError(
            f"{name} holds several sets of weights that fit: "
            f"{', '.join(found.key for found in fitting)}. Say which with --weights-key, or weights_key in a YAML file."
        )
    return WeightSet(first.key, _named_for(network, wanted | first.state), first.notes)


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _bare_state(network: nn.Module) -> State:
    return {_bare(name): tensor for name, tensor in network.state_dict().items()}


def _named_for(network: nn.Module, bare: State) -> State:
    return {name: bare[_bare(name)] for name in network.state_dict()}


def _mended(found: WeightSet, network: nn.Module, run: ScoresOf) -> WeightSet:
    """Drop spare layers that MONAI never ran, and put NaN for missing ones that no score reads.

    If a scan did reach such a layer, its request would fail, and give no wrong mask.
    """
    wanted = _bare_state(network)
    unused = tuple(
        _bare(f"{path}.{layer}.".lstrip("."))
        for path, module in network.named_modules(remove_duplicate=False)
        for layer in UNUSED_LAYERS.get(type(module).__name__, ())
    )
    spare = [n for n in found.state if n not in wanted and f"{n}.".startswith(unused)]
    state = {name: tensor for name, tensor in found.state.items() if name not in spare}
    lacking = [n for n, tensor in wanted.items() if n not in state and tensor.is_floating_point()]
    if lacking and not _misfit(state | {name: wanted[name] for name in lacking}, wanted):
        blanks = {name: torch.full_like(wanted[name], torch.nan) for name in lacking}
        if _same_scores(network, wanted | state, wanted | state | blanks, run):
            state |= blanks
        elif not all(name.startswith(unused) for name in lacking):  # the refusal names the others
            state |= {name: blanks[name] for name in lacking if name.startswith(unused)}
    notes = (
        spare and f"the checkpoint's {some(spare, 2)}, which no mask depends on, were left out",
        lacking and f"the checkpoint lacks {some(lacking, 2)}, which no mask depends on",
    )
    return WeightSet(found.key, state, tuple(note for note in notes if note))


@torch.no_grad()
def _same_scores(network: nn.Module, first: State, second: State, run: ScoresOf) -> bool:
    trial, scores = copy.deepcopy(network).eval(), []
    for state in (first, second):
        trial.load_state_dict(_named_for(trial, state))
        if not isinstance(given := run(trial), torch.Tensor):
            return False
        scores.append(given)
    return torch.equal(*scores)


def _states(node: Any, key: str, depth: int = 0) -> Iterator[WeightSet]:
    """Yield each dictionary within `node` that holds tensors."""
    if depth > _DEEPEST or not isinstance(node, Mapping | list | tuple):
        return
    items = dict(node.items() if isinstance(node, Mapping) else enumerate(node))
    tensors = {
        _bare(name): value
        for name, value in items.items()
        if isinstance(name, str) and isinstance(value, torch.Tensor) and name != "n_averaged"
    }
    if tensors:
        yield WeightSet(key, tensors)
    for name, child in items.items():
        yield from _states(child, f"{key}/{name}".removeprefix("/"), depth + 1)


def _by_prefix(found: WeightSet, wanted: State) -> Iterator[WeightSet]:
    """Yield the weights, and those after each prefix that a trainer's attribute may have added."""
    first = next(iter(wanted), "")
    if first not in found.state:  # a layer of a larger network may fit too, and is not meant
        for prefix in (n.removesuffix(first) for n in found.state if n.endswith(f".{first}")):
            own = {n[len(prefix) :]: t for n, t in found.state.items() if n.startswith(prefix)}
            yield WeightSet(f"{found.key}/{prefix[:-1]}".removeprefix("/"), own)
    yield found


def _misfit(state: State, wanted: State) -> str | None:
    missing = [n for n in wanted if n not in state and not n.endswith("num_batches_tracked")]
    for name, tensor in wanted.items():
        if name in state and state[name].shape != tensor.shape:
            return f"{name} is {list(state[name].shape)}, and the network's {list(tensor.shape)}"
    extra = [name for name in state if name not in wanted]
    causes = [f"they lack {some(missing, 2)}"] * bool(missing)
    causes += [f"the network lacks {some(extra, 2)}"] * bool(extra)
    return "; ".join(causes) or None


def differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors differ. NaN, which stands for an unused layer, equals itself here."""
    return not torch.equal(first.nan_to_num(), second.nan_to_num())
