"""What is measured: a scan and a bundle, served by us and run by stock MONAI."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from benchmarks.serve import Serve
from benchmarks.stock import StockBundle
from benchmarks.tuned import TunedBundle
from monai_triton.core.contract import format_shape
from monai_triton.core.scan import Scan
from monai_triton.finding.reading import read_scan
from monai_triton.formats import nifti
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.demo.phantom import centred_affine, make_phantom
from monai_triton_server.sources import find_source, is_weights_file
from monai_triton_server.sources.bundle.source import BundleSource


def data_folder() -> Path | None:
    """The real scans and stand-in weights that the tests use too."""
    folder = os.environ.get("MONAI_TRITON_TEST_DATA")
    return Path(folder).resolve() if folder else None


def as_array(file: Path) -> Scan:
    """A file's scan in float32 and C order."""
    scan = read_scan(file)
    return Scan(np.array(scan.voxels, np.float32, order="C"), scan.affine)


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def resized(scan: Scan, shape: tuple[int, ...], mode: str = "trilinear") -> Scan:
    """The same anatomy with other voxels."""
    assert scan.affine is not None
    voxels = torch.from_numpy(np.array(scan.voxels, np.float32, order="C"))
    zoom = np.diag([*np.divide(scan.shape, shape), 1])
    zoom[:3, 3] = (zoom.diagonal()[:3] - 1) / 2
    return Scan(
        F.interpolate(voxels[None, None], shape, mode=mode)[0, 0].numpy(), scan.affine @ zoom
    )


@dataclass
class Subject:
    """The scan and the model that are measured."""

    file: Path
    source: str
    weights: Path | None
    work: Path

    @classmethod
    def choose(cls, file: Path | None, weights: str | None, work: Path) -> "Subject":
        """What is given; else the test data; else a phantom, with the demo network."""
        data = data_folder()
        source = "spleen_ct_segmentation" if file else "demo"
        if data and not file:
            file, source = (
                data / "data/dicom/abdomen_512x512x109",
                str(data / "bundles/spleen_standin"),
            )
        if not file:
            shape, file = (512, 512, 109), work / "phantom.nii.gz"
            phantom = make_phantom(0, shape, centred_affine(shape, (0.78, 0.78, 2.5)))
            file.write_bytes(
                nifti.encode(phantom.voxels, Scan(phantom.voxels, phantom.affine), packed=True)
            )
        if weights and is_weights_file(weights):
            return cls(file, "spleen_ct_segmentation", Path(weights), work)
        return cls(file, weights or source, None, work)

    @cached_property
    def scan(self) -> Scan:
        """Both sides get this array."""
        return as_array(self.file)

    def __str__(self) -> str:
        assert self.scan.affine is not None
        spacing_mm = np.linalg.norm(self.scan.affine[:3, :3], axis=0).round(2)
        return (
            f"Scan: `{self.file.name}`, {format_shape(self.scan.shape)} voxels of "
            f"{format_shape(spacing_mm)} mm. Weights: `{Path(self.weights or self.source).name}`."
        )

    def network(self) -> tuple[BundleSource, torch.nn.Module]:
        """The bundle, and its network as MONAI builds it."""
        bundle = find_source(self.source, self.work)
        assert isinstance(bundle, BundleSource)
        return bundle, bundle.load(self.weights).networks[0]

    def stock(self) -> StockBundle:
        """The baseline, on a GPU if there is one."""
        return StockBundle(*self.network(), _device())

    def tuned(self) -> TunedBundle:
        """The same as an expert would run it, once it has been told to `tune`."""
        return TunedBundle(*self.network(), _device())

    def repository(self, name: str, **models: AddOptions) -> Path:
        """A repository with a model for each keyword, written once."""
        folder = self.work / name
        for model, options in models.items() if not folder.exists() else ():
            options = replace(options, name=model, weights=self.weights, check=False)
            add(self.source, folder, options, lambda _: None)
        return folder

    def serve(self, repository: Path | None = None) -> Serve:
        """By default a server with the shipped model alone."""
        repository = repository or self.repository(
            "shipped", spleen_seg=AddOptions(keep_largest=True)
        )
        return Serve(repository, self.work / "server.log")


def stock_mask(stock: StockBundle, scan: Scan) -> NDArray[Any]:
    """The baseline's labels."""
    assert scan.affine is not None
    return np.asarray(stock.predict(scan.voxels[None], scan.affine)[0])
