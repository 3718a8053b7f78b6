"""The model `bright` on a real server, with calls of its network that take as long as a test says."""

import shutil
import time

from benchmarks.serve import wait_until
from monai_triton_server.repository import layout
from tests.support.cohort import block

_SLOWED = """
import pathlib, time
from monai_triton_server.backend.network import BlsNetwork

def slowed(*arguments, exchange=BlsNetwork.exchange, folder=pathlib.Path({folder!r})):
    with (folder / "calls").open("a") as calls:
        calls.write(".")
    started = time.monotonic()
    while time.monotonic() - started < float((folder / "call_s").read_text()):
        time.sleep(0.01)
    return exchange(*arguments)

BlsNetwork.exchange = slowed
"""


def long_scan(seed=0, slices=300):
    """It takes a call of the network for every 50 slices, or more."""
    scan = block(seed, slices)
    scan.voxels[2:-2, 2:-2][scan.voxels[2:-2, 2:-2] < 0] = -60
    return scan


class Slowed:
    """A repository with that model."""

    def __init__(self, server, folder):
        self.repository, self._folder = folder / "models", folder
        source = server.log.with_name("models")
        for name in ("bright", "bright_network"):
            shutil.copytree(source / name, self.repository / name)
        with (self.repository / "bright/1/model.py").open("a") as model:
            model.write(_SLOWED.format(folder=str(folder)))
        (folder / "calls").touch()
        self.set_call_s(0)

    def add_twice(self):
        """The same as `twice`, with two instances."""
        twice = shutil.copytree(self.repository / "bright", self.repository / "twice")
        config = layout.read_config(twice)
        config.name, config.instance_group[0].count = "twice", 2
        (twice / layout.CONFIG).write_text(layout.config_text(config))

    def set_call_s(self, seconds):
        """Also for the call that is under way."""
        (self._folder / "next").write_text(str(seconds))
        (self._folder / "next").replace(self._folder / "call_s")

    @property
    def calls(self):
        """How many have begun."""
        return (self._folder / "calls").stat().st_size

    def wait_for_a_call(self, since):
        wait_until(lambda: self.calls > since)
        time.sleep(0.05)
