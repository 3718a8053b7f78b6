"""Regions of system and CUDA shared memory.

tritonclient's own system regions cannot set permissions, and end the process with SIGBUS when
/dev/shm is full. These reserve their space first, and hold a lock that shows their owner is alive.
"""

import contextlib
import mmap
import os
import secrets
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.errors import SharedMemoryError
from monai_triton.extras import needs_extra

SHM_FOLDER = Path("/dev/shm")
PREFIX = "monai_triton_"


def _unique_name() -> str:
    return f"{PREFIX}{os.getpid()}_{secrets.token_hex(8)}"


class SystemRegion:
    """A file in /dev/shm, which is removed at the latest when the process ends."""

    kind = "system"
    device = None

    def __init__(self, byte_size: int, permissions: int) -> None:
        if sys.platform != "linux":
            raise SharedMemoryError("shared memory needs Linux")
        import fcntl

        self.name, self.byte_size = _unique_name(), byte_size
        path = SHM_FOLDER / self.name
        try:
            descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        except OSError as error:
            raise SharedMemoryError(f"{SHM_FOLDER} cannot be used: {error.strerror}") from error
        # It frees the region, even if the server still maps it.
        self.release = weakref.finalize(self, _remove, path, descriptor, os.getpid())
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # before it has a size: see remove_abandoned
            os.fchmod(descriptor, permissions)
            os.posix_fallocate(descriptor, 0, byte_size)
            self._map = mmap.mmap(descriptor, byte_size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except OSError as error:
            self.release()
            raise SharedMemoryError(
                f"{SHM_FOLDER} has no room for {byte_size >> 20} MB: {error.strerror}"
            ) from error

    def fields(self) -> dict[str, Any]:
        """Return what the server needs to map the region, by the names of Triton's protocol."""
        return {"key": f"/{self.name}", "offset": 0, "byte_size": self.byte_size}

    def write(self, voxels: Any, dtype: np.dtype[Any]) -> None:
        """Put the scan at the region's start."""
        np.copyto(np.ndarray(voxels.shape, dtype, self._map), voxels, casting="unsafe")

    def read(self, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int) -> NDArray[Any]:
        """Return a copy of an output, since the region will be reused."""
        return np.ndarray(shape, dtype, self._map, offset).copy()


def _remove(path: Path, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        _empty(descriptor)
        path.unlink(missing_ok=True)
    os.close(descriptor)


def _empty(descriptor: int) -> None:
    """Free the pages even if a server still maps them. Truncating would crash that server."""
    with contextlib.suppress(OSError, ValueError), mmap.mmap(descriptor, 0) as pages:
        pages.madvise(mmap.MADV_REMOVE)


def remove_abandoned() -> None:
    """Remove the regions of clients that were killed: those whose lock nobody holds."""
    import fcntl

    for path in SHM_FOLDER.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if os.fstat(descriptor).st_size:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _empty(descriptor)
                    path.unlink()
            finally:
                os.close(descriptor)


def is_orphan(name: str) -> bool:
    """Return whether a registered region is one of ours whose file is gone."""
    return name.startswith(PREFIX) and not (SHM_FOLDER / name).exists()


class CudaRegion:
    """Memory on one GPU, with the methods of `SystemRegion`."""

    kind = "cuda"

    def __init__(self, byte_size: int, device: int) -> None:
        self.name, self.byte_size, self.device = _unique_name(), byte_size, device
        try:
            with needs_extra("cuda13", "CUDA shared memory"):
                import cuda.bindings  # noqa: F401  tritonclient's own message names no extra
                from tritonclient.utils import cuda_shared_memory
            self._cuda = cuda_shared_memory
            self._handle = self._cuda.create_shared_memory_region(self.name, byte_size, device)
        except Exception as error:
            raise SharedMemoryError(f"no CUDA shared memory: {error}") from error

    def fields(self) -> dict[str, Any]:
        """Return what the server needs to map the region, by the names of Triton's protocol."""
        handle = self._cuda.get_raw_handle(self._handle)
        return {"raw_handle": handle, "device_id": self.device, "byte_size": self.byte_size}

    def write(self, voxels: Any, dtype: np.dtype[Any]) -> None:
        """Put the scan at the region's start. A scan on a GPU does not pass through the host."""
        # Flat, because tritonclient takes an axis of length 1 for a gap in the data.
        if isinstance(voxels, np.ndarray):
            self._cuda.set_shared_memory_region(
                self._handle, [np.ascontiguousarray(voxels, dtype).ravel()]
            )
            return
        torch = sys.modules["torch"] if hasattr(voxels, "detach") else None
        # Neither torch nor CuPy hands over an array unless its GPU is the current one.
        with torch.cuda.device(self.device) if torch else voxels.device:
            if torch:
                flat = voxels.detach().to(getattr(torch, dtype.name)).contiguous().view(-1)
            else:
                flat = voxels.astype(dtype, order="C", copy=False).ravel()
            self._cuda.set_shared_memory_region_from_dlpack(self._handle, [flat])

    def read(self, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int) -> NDArray[Any]:
        """Copy an output to the host. tritonclient's reader would copy the whole region."""
        from cuda.bindings import runtime

        result = np.empty(shape, dtype)
        (status,) = runtime.cudaMemcpy(
            result.ctypes.data,
            self._handle._base_addr + offset,
            result.nbytes,
            runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost,
        )
        if status != runtime.cudaError_t.cudaSuccess:
            raise SharedMemoryError(f"CUDA shared memory cannot be read: {status.name}")
        return result

    def release(self) -> None:
        """Free the region. The server must have let go of it."""
        self._cuda.destroy_shared_memory_region(self._handle)


Region = SystemRegion | CudaRegion
