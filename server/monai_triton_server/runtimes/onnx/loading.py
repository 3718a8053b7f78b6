"""Run an ONNX file with ONNX Runtime, on host tensors."""

from collections.abc import Mapping, Sequence

import torch

from monai_triton.extras import needs_extra
from monai_triton_server.runtimes.base import LoadedNetwork, LoadJob

_CUDA = "CUDAExecutionProvider"
_QUICK_SEARCH = {"cudnn_conv_algo_search": "HEURISTIC"}  # what the config's parameter asks for


class OnnxNetwork(LoadedNetwork):
    """Runs on the job's GPU, if this build of ONNX Runtime can use it."""

    form = "onnx"

    def __init__(self, job: LoadJob) -> None:
        with needs_extra("onnx", "Serving an ONNX model"):
            import onnxruntime

        providers: list[object] = ["CPUExecutionProvider"]
        if job.device.type == "cuda" and _CUDA in onnxruntime.get_available_providers():
            providers.insert(0, (_CUDA, {"device_id": job.device.index, **_QUICK_SEARCH}))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads would spin, and take the CPU from the pipeline's process.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(str(job.file), options, providers=providers)
        self._outputs = list(job.outputs)
        if job.device.type == "cuda" and _CUDA not in self._session.get_providers():
            job.fall_back("this onnxruntime cannot use a GPU (onnxruntime-gpu, in its place, can)")

    def __call__(
        self, inputs: Mapping[str, torch.Tensor], room: torch.Tensor | None = None
    ) -> Sequence[torch.Tensor]:
        """Run the network."""
        feed = {name: tensor.numpy() for name, tensor in inputs.items()}
        return [torch.from_numpy(array) for array in self._session.run(self._outputs, feed)]
