"""One segmentation model's answer to the scan of a request."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
import triton_python_backend_utils as pb_utils

from monai_triton.core import contract
from monai_triton.core.errors import ScanError
from monai_triton.core.findings import enforce_findings
from monai_triton.core.report import SegmentationReport
from monai_triton_server.backend.instance import ModelInstance
from monai_triton_server.backend.network import BlsNetwork
from monai_triton_server.backend.pipeline import LoadedPipeline
from monai_triton_server.backend.tasks.parameters import ScanParameters
from monai_triton_server.backend.tensors import input_of
from monai_triton_server.engine.chain import Results
from monai_triton_server.engine.observer import Observer
from monai_triton_server.engine.segment import ScanRequest, Segmenter


@dataclass(frozen=True)
class SharedWork:
    """What the models of one request have run so far, and the networks that ran it."""

    done: Results = field(default_factory=dict)
    networks: dict[str, BlsNetwork] = field(default_factory=dict)


@dataclass(frozen=True)
class ScanModel:
    """A version of a segmentation model, as it runs in an instance."""

    instance: ModelInstance
    pipeline: LoadedPipeline

    def segment(
        self,
        request: pb_utils.InferenceRequest,
        parameters: ScanParameters,
        observer: Observer,
        shared: SharedWork,
    ) -> tuple[dict[str, torch.Tensor], SegmentationReport]:
        """Return the volumes that the request names as outputs, and the report."""
        asked, wanted = _read(request, parameters), request.requested_output_names()
        networks = self.pipeline.networks(shared.networks)
        if asked.probabilities and contract.PROBABILITIES not in wanted:
            raise ScanError(
                f"probabilities come as the output {contract.PROBABILITIES}", "parameter"
            )
        segmenter = Segmenter(self.pipeline.plan, self.instance.device, self.instance.limits)
        folds = [fold for network in networks for fold in network.folds()]
        result = segmenter(asked, folds, observer, shared.done)
        report = self.pipeline.mask_report(networks, result, observer)
        enforce_findings(report, asked.accept)
        self.instance.count(report, asked.scan.squeeze(0).shape)
        made = {
            contract.MASK: result.mask,
            contract.CONTOUR: result.contour,
            contract.PROBABILITIES: result.probabilities,
        }
        return {n: v for n, v in made.items() if n in wanted and v is not None}, report


def _read(request: pb_utils.InferenceRequest, parameters: ScanParameters) -> ScanRequest:
    scan = input_of(request, contract.IMAGE)
    affine = pb_utils.get_input_tensor_by_name(request, contract.AFFINE)
    return ScanRequest(
        scan=scan if scan.ndim == 4 else scan[0],  # the batch axis of one doubles as one channel
        affine=None if affine is None else torch.from_dlpack(affine)[0].cpu().numpy().copy(),
        mode=parameters.mode,
        keep_largest=parameters.keep_largest,
        contour=contract.CONTOUR in request.requested_output_names(),
        labels=None if parameters.labels is None else list(map(str, parameters.labels)),
        # Not by the output alone: a client that names no outputs asks for all of them.
        probabilities=parameters.probabilities,
        # The tutorial's contract has no parameters, and takes an array as it comes.
        accept=parameters.accepted(otherwise=("assumed_geometry",)),
    )
