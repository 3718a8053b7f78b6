"""Requests to a classifier: a file's bytes in, its label out. One bad file fails alone."""

from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as pb_utils

from monai_triton.core import contract
from monai_triton.core.errors import ScanError
from monai_triton.core.report import Report
from monai_triton_server.backend import decode
from monai_triton_server.backend.pair import Pair
from monai_triton_server.backend.served import Served
from monai_triton_server.engine import findings
from monai_triton_server.engine.classify import Classifier
from monai_triton_server.engine.faults import is_out_of_memory
from monai_triton_server.engine.stopwatch import Stopwatch


class Classification:
    def __init__(self, served: Served, pair: Pair) -> None:
        self._served, self._pair, self._spec = served, pair, pair.spec
        self._classifier = Classifier(pair.spec, served.device, served.limits)

    def __call__(self, requests: list[Any]) -> list[Any]:
        watch = Stopwatch(self._served.device)
        responses: dict[int, Any] = {}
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
            network = self._pair.network(requests)
            scores = self._classifier.scores(images, network)
        except Exception as error:
            if type(error) is RuntimeError and "size" in str(error) and not is_out_of_memory(error):
                error = ScanError(
                    f"the network cannot take an image of {contract.format_shape(shape)}"
                )
            return [self._served.failure(error) for _ in requests]
        watch.lap("network")
        shared = {
            "batch_size": len(images),
            "warnings": list(findings.about_weights(self._pair.export)),
            "seconds": watch.seconds(),
        }
        shared = self._pair.account(network, shared)
        return [self._answer(one, shared, shape) for one in scores]

    def _answer(self, scores: torch.Tensor, shared: Report, shape: tuple[int, ...]) -> Any:
        try:
            report = self._classifier.read(scores)
        except Exception as error:
            return self._served.failure(error)
        # No batch axis: the published clients read element 0 as the label.
        label = pb_utils.Tensor(contract.OUTPUT, np.array([report["label"].encode()], dtype=object))
        return pb_utils.InferenceResponse(
            output_tensors=[label, self._served.finish(report | shared, shape)]
        )
