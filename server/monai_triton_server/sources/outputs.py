"""The scores of a network that returns a list, a tuple or a dictionary."""

from collections.abc import Iterator, Mapping, Sequence
from typing import no_type_check

import torch

OutputPath = tuple[int | str, ...]  # the indices and keys that lead to a tensor


def tensors_in(output: object, path: OutputPath = ()) -> Iterator[tuple[OutputPath, torch.Tensor]]:
    """Yield each tensor in a network's output, with the path that leads to it."""
    if isinstance(output, torch.Tensor):
        yield path, output
    elif isinstance(output, Mapping | list | tuple):
        for key, item in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from tensors_in(item, (*path, key))


def returning(network: torch.nn.Module, path: Sequence[int | str]) -> torch.nn.Module:
    """Return the network, wrapped so that its output is only the tensor at this path."""
    for key in path:
        scripted, network = isinstance(network, torch.jit.ScriptModule), _Item(network, key).eval()
        network = torch.jit.script(network) if scripted else network
    return network


class _Item(torch.nn.Module):
    __constants__ = ("key",)  # TorchScript indexes a tuple only by a constant

    def __init__(self, network: torch.nn.Module, key: int | str) -> None:
        super().__init__()
        self.network, self.key = network, key

    @no_type_check  # TorchScript infers what it returns
    def forward(self, x: torch.Tensor):
        return self.network(x)[self.key]
