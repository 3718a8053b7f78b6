"""Every error that this package raises on purpose."""

import errno
from collections.abc import Sequence

_HOW_TO_ACCEPT = ". If you know better, pass --accept "


class MonaiTritonError(Exception):
    """The base class of every error that monai-triton raises. Its message names the cause.

    Attributes:
        code: A word for programs to act on, such as `too_large`. Unlike the message, it is the same
            in every release.
    """

    code = "internal"

    def __init__(self, message: str = "", code: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code


class ScanError(MonaiTritonError):
    """The scan or the request is at fault, so sending it again will not help.

    Attributes:
        reason: The message, without its advice to pass `--accept`.
        accept: The codes to give as `accept` to segment the scan all the same, if any would do.
    """

    code = "invalid_scan"

    def __init__(
        self, message: str = "", code: str | None = None, accept: Sequence[str] = ()
    ) -> None:
        super().__init__(message + _HOW_TO_ACCEPT + ",".join(accept) if accept else message, code)
        self.reason, self.accept = message, tuple(accept)

    @classmethod
    def from_text(cls, text: str, code: str) -> "ScanError":
        """Rebuild an error that a server sent, since Triton carries only an error's text."""
        reason, _, codes = text.partition(_HOW_TO_ACCEPT)
        return cls(reason, code, codes.split(",") if codes else ())


class OutputError(MonaiTritonError):
    """A result could not be written. The code is `disk_full` if that is why."""

    code = "output"

    @classmethod
    def of(cls, target: object, error: OSError) -> "OutputError":
        """Return the error for a failed write, with `disk_full` if the disk or a quota is used up."""
        code = "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else None
        return cls(f"{target} cannot be written: {error.strerror or error}", code)


class ServerError(MonaiTritonError):
    """The server failed the request, or cannot serve it. `code` tells the causes apart."""


class ServerUnavailableError(ServerError):
    """The server is down, full or not ready. Sending the scan again later may help."""

    code = "unavailable"


class DeadlineError(ServerError):
    """The server gave no answer within the timeout, or made no progress for that long."""

    code = "deadline"


class UnreachableError(ServerUnavailableError):
    """The request never reached a model, so it is safe to send it to any server."""


class SilentError(UnreachableError, DeadlineError):
    """The server hangs: it accepts requests, and answers none."""


class BusyError(ServerUnavailableError):
    """The model's queue is full."""


class UnknownModelError(ServerError):
    """The server has no such model or version."""

    code = "unknown_model"


class SharedMemoryError(ServerError):
    """Shared memory cannot be used. `rpc.protocols.messages` gives the reasons that have a code."""


class OutdatedServerError(ServerError):
    """The server's code does not know an option of the request, and ignored it."""

    code = "outdated_server"

    @classmethod
    def of(cls, option: str) -> "OutdatedServerError":
        """Return the error for the option of this name."""
        return cls(
            f"the server ignored the request for {option}, so its code is older than this "
            "client's; upgrade the server, and rebuild its monai.tar.gz if it has one"
        )


class TokenError(ValueError):
    """The token cannot be sent."""


class DifferentWeightsError(ServerError):
    """Two replicas would give different masks, so their results must not be mixed."""

    code = "different_weights"

    @classmethod
    def of(cls, model: str, first: str | None, second: str | None) -> "DifferentWeightsError":
        """Return the error for these two digests of the model's weights."""
        return cls(
            f"the servers have different weights for {model} (sha256 {str(first)[:12]} and "
            f"{str(second)[:12]}); give every replica the same repository"
        )


def cause_of(error: BaseException) -> str:
    """Describe any error in one line."""
    if isinstance(error, MonaiTritonError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
