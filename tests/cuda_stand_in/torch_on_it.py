"""Makes torch's CPU build act as if it had the GPUs of `libcuda.c`. It knows nothing of the product.

A tensor "on a GPU" is a CPU tensor whose storage is marked with that GPU's number. It says so when
asked, passes the mark on to what is computed from it, and crosses DLPack as GPU memory.
"""

import contextlib
import ctypes
import importlib.machinery
import os
import sys
import types

_DL_CUDA, _DEVICE_OFFSET = 2, 8  # in DLPack's DLTensor: the type, and then the number


def when_torch_is_imported():
    """For a .pth file, so that processes which need no torch start as fast as ever."""

    def find_spec(name, *_):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda torch: (execute(torch), _patch(torch))
        return spec

    sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))


def _device_in(capsule):
    pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_of.restype, pointer_of.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    return (ctypes.c_int * 2).from_address(pointer_of(capsule, b"dltensor") + _DEVICE_OFFSET)


def _patch(torch):
    runtime, Tensor, cuda = ctypes.CDLL("libcuda.so.1"), torch.Tensor, torch.cuda
    leaves, plain = torch.utils._pytree.tree_leaves, torch._C.DisableTorchFunction
    from_dlpack, load = torch.from_dlpack, torch.jit.load

    def number(call):
        call(ctypes.byref(found := ctypes.c_int()))
        return found.value

    def gpu_of(tensor):
        with plain():
            return getattr(tensor.untyped_storage(), "gpu", None)

    def marked(result, gpu):
        with plain():
            for tensor in (leaf for leaf in leaves(result) if isinstance(leaf, Tensor)):
                tensor.untyped_storage().gpu = gpu
        return result

    def index_of(device):
        index = device if isinstance(device, int) else torch.device(device).index
        return cuda.current_device() if index is None else index

    @contextlib.contextmanager
    def selected(device):
        before = cuda.current_device()
        cuda.set_device(device)
        try:
            yield
        finally:
            cuda.set_device(before)

    def with_room(device):
        with selected(device):
            if runtime.cudaMalloc(ctypes.byref(start := ctypes.c_void_p()), ctypes.c_size_t(1)):
                raise RuntimeError("CUDA error: out of memory")
            runtime.cudaFree(start)
        return index_of(device)

    def is_device(value):
        named = isinstance(value, str) and value.startswith(("cpu", "cuda"))
        return named or isinstance(value, torch.device)

    def to_dlpack(tensor, gpu):
        if gpu != cuda.current_device():
            raise BufferError(f"Can't export tensors on a different CUDA device index: {gpu}")
        _device_in(capsule := torch.utils.dlpack.to_dlpack(tensor))[:] = _DL_CUDA, gpu
        return capsule

    answers = {
        Tensor.device.__get__: lambda _, gpu: torch.device("cuda", gpu),
        Tensor.is_cuda.__get__: lambda *_: True,
        Tensor.is_cpu.__get__: lambda *_: False,
        Tensor.__dlpack_device__: lambda _, gpu: (_DL_CUDA, gpu),
        Tensor.__dlpack__: to_dlpack,
        Tensor.cpu: lambda tensor, _: tensor.clone(),
    }

    class OnGpus(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            kwargs = kwargs or {}
            tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            gpus = [gpu_of(tensor) for tensor in tensors]
            gpu = own = next((gpu for gpu in gpus if gpu is not None), None)
            if function is Tensor.pin_memory:
                return args[0].clone()
            if gpu is not None and function in answers:
                return answers[function](args[0], gpu)
            if gpu is not None and function in (Tensor.numpy, Tensor.__array__):
                raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy")
            if function is torch.device:
                return function(*args, **kwargs)
            for device in filter(is_device, (*args, kwargs.get("device"))):
                gpu = with_room(device) if "cuda" in str(device) else None
                args = ["cpu" if value is device else value for value in args]
                kwargs = kwargs | {"device": "cpu"} if "device" in kwargs else kwargs
            result = function(*args, **kwargs)
            if function is Tensor.copy_ or gpu is own is None:
                return result
            moved = gpu != own and tensors and isinstance(result, Tensor)
            return marked(result.clone() if moved else result, gpu)

    def from_any_dlpack(source):
        kind, gpu = source.__dlpack_device__()
        if kind != _DL_CUDA:
            return from_dlpack(source)
        _device_in(capsule := source.__dlpack__())[:] = 1, 0
        return marked(from_dlpack(capsule), gpu)

    def load_anywhere(file, map_location=None):
        module = load(file, "cpu")
        if "cuda" not in str(map_location):
            return module

        def forward(batch, *others):
            if gpu_of(batch) != index_of(map_location):
                raise RuntimeError("Expected all tensors to be on the same device")
            note(f"batch of {len(batch)}")
            if len(batch) > int(os.environ.get("STAND_IN_LARGEST_BATCH", len(batch))):
                raise RuntimeError("CUDA out of memory")
            return marked(module(batch, *others), gpu_of(batch))

        forward.forward = module.forward
        return forward

    def note(text):
        with open(os.environ["STAND_IN_LOG"], "a") as log:
            print(text, file=log)

    torch.version.cuda = "12.6"
    torch.from_dlpack, torch.jit.load = from_any_dlpack, load_anywhere
    cuda.device_count = lambda: number(runtime.cudaGetDeviceCount)
    cuda.is_available = lambda: cuda.device_count() > 0
    cuda.current_device = lambda: number(runtime.cudaGetDevice)
    cuda.set_device = lambda device: runtime.cudaSetDevice(index_of(device))
    cuda.device, cuda.synchronize = selected, lambda *_: None
    cuda.get_device_name = lambda index=0: f"stand-in {index}"
    cuda.get_device_properties = lambda _: types.SimpleNamespace(total_memory=16 << 30)
    cuda.empty_cache = lambda: note(f"cache of GPU {cuda.current_device()} emptied")
    OnGpus().__enter__()
