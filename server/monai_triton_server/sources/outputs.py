"""The scores of a network that returns a list, a tuple or a dictionary."""

from collections.abc import Iterator, Mapping, Sequence
from typing import no_type_check

import torch

OutputPath = tuple[int | str, ...]  # the indices and keys that lead to a tensor


def tensors_in(output: object, place: OutputPath = ()) -> Iterator[tuple[OutputPath, torch.Tensor]]:
    """Each with its place."""
    if isinstance(output, torch.Tensor):
        yield place, output
    elif isinstance(output, Mapping | list | tuple):
        for key, item in output.items() if isinstance(output, Mapping) else enumerate(output):
            yield from tensors_in(item, (*place, key))


def returning(network: torch.nn.Module, place: Sequence[int | str]) -> torch.nn.Module:
    """The network, with only the tensor at this place for its output."""
    for key in place:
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
