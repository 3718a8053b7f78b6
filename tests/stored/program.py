"""A user's program. It runs on any version, and prints what it sees as JSON.

python program.py surface              the names, arguments and flags that are there
python program.py use GRPC HTTP SCAN   what comes of using them; it writes to the current folder
"""

import contextlib
import csv
import inspect
import io
import json
import sys
import typing
from pathlib import Path

import nibabel
import numpy as np
import typer

import monai_triton
from monai_triton import Client, MonaiTritonError, ScanError
from monai_triton.cli import app, main


def surface():
    from monai_triton_server.cli import app as server_app

    return {
        "classes": {
            name: _class(getattr(monai_triton, name))
            for name in monai_triton.__all__
            if name[0].isupper()
        },
        "codes": [ScanError("a").code, ScanError("a", "b").code, ScanError("a", code="b").code],
        "monai-triton": _commands(app),
        "monai-triton-server": _commands(server_app),
    }


def _class(kind):
    members = {n: m for n, m in vars(kind).items() if n[0] != "_" or m is Client.__init__}
    members |= {n: None for n in getattr(kind, "__dataclass_fields__", ()) if n[0] != "_"}
    return {"bases": {base.__name__: True for base in kind.__mro__}} | {
        name: _arguments(member) if callable(member) else {} for name, member in members.items()
    }


def _arguments(function):
    given = inspect.signature(function).parameters.values()
    return {"required": [p.name for p in given if p.default is p.empty]} | {
        p.name: {"default": repr(p.default)} | ({} if p.kind is p.KEYWORD_ONLY else {"at": at})
        for at, p in enumerate(given)
    }


def _commands(application):
    commands = typer.main.get_command(application).commands
    return {name: _flags(command) for name, command in commands.items()}


def _flags(command):
    options, types = command.params, typing.get_type_hints(inspect.unwrap(command.callback))
    arguments = [option for option in options if option.param_type_name == "argument"]
    return {
        f"argument {arguments.index(option)}" if option in arguments else flag: {
            "default": str(getattr(option.default, "value", option.default)),
            "choices": dict.fromkeys(_choices(types[option.name]), True),
            "shape": [option.nargs, option.multiple, option.required, option.envvar],
        }
        for option in options
        for flag in (*option.opts, *option.secondary_opts)
    }


def _choices(kind):
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    own = [member.value for member in getattr(kind, "__members__", {}).values()]
    return own + [choice for part in typing.get_args(kind) for choice in _choices(part)]


def use(grpc_url, http_url, scan):
    seen = {}
    for name, url, transport in (("grpc", grpc_url, "shm"), ("http", http_url, "wire")):
        with Client(url, model="bright", transport=transport) as client:
            result = client.segment(scan, contour=True, keep_largest=True, version=1)
            result.save(f"{name}_mask.nii.gz")
            seen[name] = {
                "report": result.report | {"seconds": dict.fromkeys(result.report["seconds"])},
                "contour": int(result.contour.sum()),
                "model": next(m for m in client.models() if m["name"] == "bright"),
                # Only the server looks for NaN.
                "refusal": _error(client, nibabel.load(scan).get_fdata() * np.nan),
                "unknown": _error(client, scan, model="liver"),
            }
    sys.argv[1:] = ["segment", scan, "-o", "out", "--model=bright", "--mode=fast", "--preview"]
    sys.argv += ["--url", grpc_url]
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            main()
        except SystemExit as end:
            seen["status"] = end.code or 0
    (row,) = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    seen["columns"] = {column: at for at, column in enumerate(row)}
    seen["row"] = {column: row[column] for column in ("label", "volume_ml", "outputs")}
    return seen


def _error(client, scan, **options):
    try:
        client.segment(scan, **options)
    except MonaiTritonError as error:
        public = (kind.__name__ for kind in type(error).__mro__)
        return next(name for name in public if name in monai_triton.__all__)
    return None


if __name__ == "__main__":
    outcome = {"surface": surface, "use": use}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({"from": monai_triton.__file__, "saw": outcome}))
