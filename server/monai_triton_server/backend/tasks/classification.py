"""Requests to a classifier: a file's bytes in, its label out. One bad file fails alone."""

from __future__ import annotations

import numpy as np
import torch
import triton_python_backend_utils as pb_utils

from monai_triton.core import contract
from monai_triton.core.errors import ScanError
from monai_triton_server.backend.failures import is_about_input_size
from monai_triton_server.backend.pair import Pair
from monai_triton_server.backend.served import Served, Waiting
from monai_triton_server.backend.tasks import decode
from monai_triton_server.backend.tensors import Requests, Responses
from monai_triton_server.engine.classify import Classifier
from monai_triton_server.engine.observer import StageTimer


class ClassificationTask:
    """Runs the images of one shape in a dynamic batch through the network together."""

    def __init__(self, served: Served, pair: Pair) -> None:
        self._served, self._pair = served, pair
        self._classifier = Classifier(pair.plan, served.device, served.limits)

    def __call__(self, requests: Requests) -> Responses:
        """A response for each request. One that fails leaves the others alone."""
        watch = StageTimer(Waiting(requests), self._served.device)
        responses: dict[int, pb_utils.InferenceResponse] = {}
        by_shape: dict[torch.Size, dict[int, torch.Tensor]] = {}
        for index, request in enumerate(requests):
            try:
                if probed := self._pair.probe(request):
                    responses[index] = probed
                else:
                    image = self._prepare(request)
                    by_shape.setdefault(image.shape, {})[index] = image
            except Exception as error:
                responses[index] = self._served.failure(error)
        watch.lap("pre")
        for images in by_shape.values():
            answers = self._classify(list(images.values()), watch)
            responses.update(zip(images, answers, strict=True))
        return [responses[index] for index in range(len(requests))]

    def _prepare(self, request: pb_utils.InferenceRequest) -> torch.Tensor:
        files = pb_utils.get_input_tensor_by_name(request, contract.IMAGE).as_numpy()
        if files.size != 1:
            raise ScanError(
                f"send one file in a request, not {files.size}; the server batches them"
            )
        arguments = (bytes(files.item()), len(self._pair.plan.input.channels), self._served.limits)
        if self._pair.plan.input.spatial_dims == 2:
            return self._classifier.prepare(decode.decode_picture(*arguments), np.eye(4))
        scan = decode.decode_volume(*arguments)
        assert scan.affine is not None
        return self._classifier.prepare(
            decode.as_tensor(scan.voxels).view(-1, *scan.shape), scan.affine
        )

    def _classify(self, images: list[torch.Tensor], watch: StageTimer) -> Responses:
        shape = images[0].shape[1:]
        try:
            network = self._pair.network()
            scores = watch.follow(network)(torch.stack(images)).cpu()
        except Exception as error:
            if is_about_input_size(error):
                size = contract.format_shape(shape)
                error = ScanError(f"the network cannot take an image of {size}")
            return [self._served.failure(error) for _ in images]
        watch.lap("network")

        def answer(one: torch.Tensor) -> pb_utils.InferenceResponse:
            try:
                found = self._classifier.read(one)
            except Exception as error:
                return self._served.failure(error)
            report = self._pair.reports.of_class(network, found, len(images), watch.observer)
            # No batch axis: the published clients read element 0 as the label.
            label = np.array([report["label"].encode()], dtype=object)
            outputs = [pb_utils.Tensor(contract.OUTPUT, label), self._served.finish(report, shape)]
            return pb_utils.InferenceResponse(output_tensors=outputs)

        return [answer(one) for one in scores]
