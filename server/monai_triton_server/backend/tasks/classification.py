"""Requests to a classifier: a file's bytes in, its label out. One bad file fails alone."""

from __future__ import annotations

import numpy as np
import torch
import triton_python_backend_utils as pb_utils

from monai_triton.core import contract
from monai_triton.core.errors import ScanError
from monai_triton_server.backend.failures import is_about_input_size
from monai_triton_server.backend.instance import CancelWatcher, ModelInstance
from monai_triton_server.backend.pipeline import LoadedPipeline
from monai_triton_server.backend.tasks import decode
from monai_triton_server.backend.tasks.parameters import RequestParameters
from monai_triton_server.backend.tensors import Outputs, Requests, Responses, json_to_triton
from monai_triton_server.engine.classify import Classifier
from monai_triton_server.engine.observer import StageTimer


class ClassificationTask:
    """Runs the images of one shape in a dynamic batch through the network together."""

    def __init__(self, instance: ModelInstance, pipeline: LoadedPipeline) -> None:
        self._instance, self._pipeline = instance, pipeline
        self._classifier = Classifier(pipeline.plan, instance.device, instance.limits)

    def __call__(self, requests: Requests) -> Responses:
        """Return a response for each request. A request that fails leaves the others alone."""
        timer = StageTimer(CancelWatcher(requests), self._instance.device)
        responses: dict[int, pb_utils.InferenceResponse] = {}
        by_shape: dict[torch.Size, dict[int, torch.Tensor]] = {}
        for index, request in enumerate(requests):
            try:
                if RequestParameters.parse(request.parameters()).probe:
                    responses[index] = pb_utils.InferenceResponse(
                        [json_to_triton(contract.REPORT, self._pipeline.probe())]
                    )
                else:
                    image = self._prepare(request)
                    by_shape.setdefault(image.shape, {})[index] = image
            except Exception as error:
                responses[index] = self._instance.failure(error)
        timer.lap("pre")
        for images in by_shape.values():
            answers = self._classify(list(images.values()), timer)
            responses.update(zip(images, answers, strict=True))
        return [responses[index] for index in range(len(requests))]

    def _prepare(self, request: pb_utils.InferenceRequest) -> torch.Tensor:
        files = pb_utils.get_input_tensor_by_name(request, contract.IMAGE).as_numpy()
        if files.size != 1:
            raise ScanError(
                f"send one file in a request, not {files.size}; the server batches them"
            )
        takes = self._pipeline.plan.input
        arguments = bytes(files.item()), len(takes.channels), self._instance.limits
        if takes.spatial_dims == 2:
            return self._classifier.prepare(decode.decode_picture(*arguments), np.eye(4))
        scan = decode.decode_volume(*arguments)
        assert scan.affine is not None
        voxels = decode.as_tensor(scan.voxels).view(-1, *scan.shape)
        return self._classifier.prepare(voxels, scan.affine)

    def _classify(self, images: list[torch.Tensor], timer: StageTimer) -> Responses:
        shape = images[0].shape[1:]
        try:
            (network,) = self._pipeline.networks()
            scores = timer.follow(network)(torch.stack(images)).cpu()
        except Exception as error:
            if is_about_input_size(error):
                size = contract.format_shape(shape)
                error = ScanError(f"the network cannot take an image of {size}")
            return [self._instance.failure(error) for _ in images]
        timer.lap("network")

        def answer(one: torch.Tensor) -> Outputs:
            found = self._classifier.read(one)
            report = self._pipeline.class_report([network], found, len(images), timer.observer)
            # No batch axis: the published clients read element 0 as the label.
            label = np.array([report["label"].encode()], dtype=object)
            self._instance.count(report, shape)
            return [
                pb_utils.Tensor(contract.OUTPUT, label),
                json_to_triton(contract.REPORT, report),
            ]

        return self._instance.answer_each(scores, answer)
