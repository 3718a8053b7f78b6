"""Find the operators of a TorchScript file that the oldest supported Triton does not have.

libtorch compiles every branch of a file when it loads, so an operator that is never run counts too.
"""

import functools
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

OLDEST_TORCH = "2.5"  # of Triton 24.10
# Each operator of that torch, with its number of arguments. env/operators.py writes it.
OPERATORS = Path(__file__).with_name("operators.txt")


@functools.cache
def _known() -> dict[str, int]:
    lines = [line.split() for line in OPERATORS.read_text().splitlines() if line[0] != "#"]
    return {name: int(count) for name, count in lines}


def too_new(saved: bytes) -> list[str]:
    """Return the operators, and new arguments of old ones, that would keep this file from loading."""
    # As loaded, with the overloads that its source resolves to.
    found = {name for node in _nodes(torch.jit.load(io.BytesIO(saved))) if (name := _fault(node))}
    # The source also has the branches that this torch's compiler drops as dead.
    names = {name.split(".")[0] for name in _known()}
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        for file in (name for name in archive.namelist() if name.endswith(".py")):
            called = re.findall(r"(?<![\w.])torch\.(\w+)\(", archive.read(file).decode())
            found |= {f"aten::{name}" for name in called} - names
    # An operator that is new altogether is named once, without its overloads.
    return sorted({name if (base := name.split(".")[0]) in names else base for name in found})


def _nodes(module: Any) -> Iterator[Any]:
    def within(block: Any) -> Iterator[Any]:
        for node in block.nodes():
            yield node
            for inner in node.blocks():
                yield from within(inner)

    # Parts of one compiled type share their code, so one of each is enough.
    for part in {part._c.qualified_name: part for part in module.modules()}.values():
        for method in part._c._method_names():
            graph = part._c._get_method(method).inlined_graph  # the graph must outlive its nodes
            yield from within(graph)


def _fault(node: Any) -> str | None:
    if node.schema() == "(no schema)":
        return None
    schema = torch._C.parse_schema(node.schema())
    name = f"{schema.name}.{schema.overload_name}".rstrip(".")
    if name not in _known():
        return name
    # A trailing argument that has its default is left out of the file.
    given = list(zip(schema.arguments, node.inputs(), strict=False))
    for argument, value in given[_known()[name] :]:
        constant = value.node().kind() == "prim::Constant"
        if not (
            constant and argument.has_default_value() and value.toIValue() == argument.default_value
        ):
            return f"{name}({argument.name}=)"
    return None
