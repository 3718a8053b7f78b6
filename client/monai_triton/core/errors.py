"""Every error that this package raises on purpose."""

import errno


class MonaiTritonError(Exception):
    """The base of all of them. The message is one line, and names the cause."""

    code = "internal"  # for programs to act on; it is the same in every release

    def __init__(self, message: str = "", code: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code


class ScanError(MonaiTritonError):
    """The scan or the request is at fault, so sending it again will not help."""

    code = "invalid_scan"


class OutputError(MonaiTritonError):
    """A result could not be written."""

    code = "output"

    @classmethod
    def of(cls, target: object, error: OSError) -> "OutputError":
        """A failed write. Its code is `disk_full` if the disk or the user's quota is used up."""
        code = "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else None
        return cls(f"{target} cannot be written: {error.strerror or error}", code)


class ServerError(MonaiTritonError):
    """The server failed the request, or cannot serve it."""


class ServerUnavailableError(ServerError):
    """The server is down, full or not ready. Sending the scan again later may help."""

    code = "unavailable"


class DeadlineError(ServerError):
    """No answer came in time."""

    code = "deadline"


def cause_of(error: BaseException) -> str:
    """Any error in one line."""
    if isinstance(error, MonaiTritonError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
