"""Prints the operators of the torch that runs it. With the torch of the oldest listed Triton:

python env/operators.py > server/monai_triton_server/runtimes/torchscript/operators.txt
"""

import torch

counts: dict[str, int] = {}
for schema in torch._C._jit_get_all_schemas():
    if schema.name.startswith(("aten::", "prim::")):
        name = f"{schema.name}.{schema.overload_name}".rstrip(".")
        counts[name] = max(counts.get(name, 0), len(schema.arguments))
release = ".".join(torch.__version__.split(".")[:2])
print(f"# The operators of torch {release} and their numbers of arguments, from env/operators.py.")
for name, count in sorted(counts.items()):
    print(name, count)
