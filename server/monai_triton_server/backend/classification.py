"""Requests to a classifier: a file's bytes in, its label out. One bad file fails alone."""

from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as pb_utils

from monai_triton import contract
from monai_triton.errors import ScanError
from monai_triton_server.backend import decode
from monai_triton_server.backend.served import Served
from monai_triton_server.pipeline import findings
from monai_triton_server.pipeline.classify import Classifier
from monai_triton_server.pipeline.spec import PipelineSpec
from monai_triton_server.pipeline.stopwatch import Stopwatch


class Classification:
    def __init__(self, served: Served, spec: PipelineSpec) -> None:
        self._served, self._spec = served, spec
        self._classifier = Classifier(spec, served.device, served.limits)

    def __call__(self, requests: list[Any]) -> list[Any]:
        watch = Stopwatch(self._served.device)
        responses: dict[int, Any] = {}
        by_shape: dict[torch.Size, dict[int, torch.Tensor]] = {}
        for index, request in enumerate(requests):
            try:
                if probed := self._served.probe(self._spec, request):
                    responses[index] = probed
                else:
                    image = self._prepare(request)
                    by_shape.setdefault(image.shape, {})[index] = image
            except Exception as error:
                responses[index] = self._served.failure(error)
        watch.lap("pre")
        for images in by_shape.values():
            answers = self._classify([requests[i] for i in images], list(images.values()), watch)
            responses.update(zip(images, answers, strict=True))
        return [responses[index] for index in range(len(requests))]

    def _prepare(self, request: Any) -> torch.Tensor:
        files = pb_utils.get_input_tensor_by_name(request, contract.IMAGE).as_numpy()
        if files.size != 1:
            raise ScanError(
                f"send one file in a request, not {files.size}; the server batches them"
            )
        arguments = (bytes(files.item()), len(self._spec.input.channels), self._served.limits)
        if self._spec.input.spatial_dims == 2:
            return self._classifier.prepare(decode.decode_picture(*arguments), np.eye(4))
        scan = decode.decode_volume(*arguments)
        assert scan.affine is not None
        return self._classifier.prepare(
            decode.as_tensor(scan.voxels).view(-1, *scan.shape), scan.affine
        )

    def _classify(
        self, requests: list[Any], images: list[torch.Tensor], watch: Stopwatch
    ) -> list[Any]:
        shape = tuple(images[0].shape[1:])
        try:
            reports = self._classifier(images, self._served.network(self._spec.network, requests))
        except Exception as error:
            if isinstance(error, RuntimeError) and "size" in str(error):
                error = ScanError(
                    f"the network cannot take an image of {contract.format_shape(shape)}"
                )
            return [self._served.failure(error) for _ in requests]
        watch.lap("network")
        shared = {
            "batch_size": len(images),
            "warnings": list(findings.about_weights(self._served.export)),
            "seconds": watch.seconds(),
        }
        return [
            pb_utils.InferenceResponse(
                output_tensors=[
                    # No batch axis: the published clients read element 0 as the label.
                    pb_utils.Tensor(
                        contract.OUTPUT, np.array([report["label"].encode()], dtype=object)
                    ),
                    self._served.finish(report | shared, shape),
                ]
            )
            for report in reports
        ]
