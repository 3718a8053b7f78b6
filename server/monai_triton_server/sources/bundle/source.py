"""A bundle's folder or zip as a `Source`: its weights, its network, and stock MONAI."""

import zipfile
from pathlib import Path, PurePosixPath

import torch

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import explained
from monai_triton_server.sources.bundle.config import CONFIG_NAMES, Bundle, config_file
from monai_triton_server.sources.bundle.describe import describe
from monai_triton_server.sources.bundle.stock import StockBundle
from monai_triton_server.sources.downloads import fetch, unpack_member

_MAX_UNPACKED_BYTES = 16 * 2**30


class BundleSource(Bundle):
    """A bundle's configuration, with all that `add` asks of a source."""

    describe = describe

    def weights(self, given: Path | None) -> Path:
        """The file given, else the bundle's own, else the published one; out of any archive."""
        download, own = self.recipe.download, self.own_weights()
        file = given or (fetch(download, self.scratch) if download and not own.exists() else own)
        if not file.is_file():
            lacking = f"{self.name} comes without its weights ({own.name}); pass --weights FILE"
            raise MonaiTritonError(f"{file}: no such file" if given else lacking)
        return unpack_member(file, download.member, self.scratch) if download else file

    def network(self, weights: Path) -> torch.nn.Module:
        """The network with a state dict's weights, or a TorchScript file as it is."""
        with explained(f"the weights {weights.name} cannot be read"):
            if "constants.pkl" in _names_in_zip(weights):  # only TorchScript has it
                return torch.jit.load(weights, map_location="cpu").eval()  # type: ignore[no-any-return]
            state = torch.load(weights, map_location="cpu", weights_only=True)
            for key in ("model", "state_dict", "net"):
                state = state[key] if isinstance(state.get(key), dict) else state
        network = self.untrained_network()
        with explained(f"the weights {weights.name} do not fit the network of {self.name}"):
            network.load_state_dict({k.removeprefix("module."): v for k, v in state.items()})
        return network

    def untrained_network(self) -> torch.nn.Module:
        """The network as the configuration builds it."""
        with explained(f"the network of {self.name} cannot be built"):
            key = "network_def" if "network_def" in self.config else "network"
            network: torch.nn.Module = self.parser().get_parsed_content(key)
            return network.eval().requires_grad_(False)

    def reference(self, network: torch.nn.Module) -> StockBundle:
        """The bundle as stock MONAI runs it."""
        return StockBundle(self, network)


def find_bundle(text: str, scratch: Path, trust: bool) -> BundleSource | None:
    """The bundle in the folder or zip at this path, if there is such a path."""
    path = Path(text).expanduser()
    if path.is_dir():
        return BundleSource(path.resolve().name, bundle_in(path, text), scratch, trust)
    if path.is_file():
        unpacked = _unzip(path, scratch / "bundle")
        return BundleSource(path.stem, bundle_in(unpacked, text), scratch, trust)
    return None


def is_weights_file(text: str) -> bool:
    """Whether the path is a file that is no zipped bundle. Torch's own files are zips too."""
    return Path(text).is_file() and _names_in_zip(Path(text)).isdisjoint(CONFIG_NAMES)


def bundle_in(folder: Path, text: str) -> Path:
    """The folder if it is a bundle, else the one bundle in it. An error calls it `text`."""
    found = [folder] if config_file(folder) else [f for f in folder.iterdir() if config_file(f)]
    if len(found) != 1:
        raise MonaiTritonError(
            f"{text} is not one MONAI bundle: expected configs/inference.json or .yaml in it"
        )
    return found[0].resolve()


def _names_in_zip(file: Path) -> set[str]:
    if not zipfile.is_zipfile(file):
        return set()
    with zipfile.ZipFile(file) as archive:
        return {PurePosixPath(name).name for name in archive.namelist()}


def _unzip(file: Path, target: Path) -> Path:
    try:
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                if not (target / name).resolve().is_relative_to(target.resolve()):
                    raise MonaiTritonError(f"{file}: the entry {name!r} lies outside the archive")
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise MonaiTritonError(f"{file} unpacks to over {_MAX_UNPACKED_BYTES >> 30} GiB")
            target.mkdir()
            archive.extractall(target)
    except zipfile.BadZipFile as error:
        raise MonaiTritonError(f"{file} is not a bundle's zip: {error}") from error
    return target
