"""Every error as an HTTP status, and one sentence that says what to do."""

from monai_triton.core import errors
from monai_triton.core.findings import REFUSED

ASK = "ask whoever runs the gateway"
SAVE = "save the segmentation in the viewer"
_ABOUT_SCANS = {
    "channels": "choose another model, or use the MONAIAuto3DSeg extension, which sends several volumes",
    "not_a_volume": "choose another model",
    "parameter": "choose other options",
    "too_large": "crop it, or resample it",
}


class Refusal(errors.MonaiTritonError):
    """An error for the viewer's user. Its message names no path, address or patient."""

    def __init__(self, status: int, cause: str, cure: str) -> None:
        super().__init__(f"{cause[:1].upper()}{' '.join(cause[1:].split())}; {cure}.")
        self.status = status

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """Turn any error into a refusal. Only the log gets the details of a fault that is not the user's."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, errors.ScanError) and error.code in REFUSED:
            codes = ",".join(error.accept) or error.code
            cure = f"correct it, or if you know better, {ASK} to pass --accept {codes}"
            return cls(422, f"the scan was refused: {error.reason}", cure)
        if isinstance(error, errors.ScanError):
            cause, _, stated_cure = str(error).partition("; ")
            cause = cause if cause.startswith(("the ", "input ")) else f"it was refused: {cause}"
            cure = _ABOUT_SCANS.get(error.code) or stated_cure or "check it, and send it again"
            return cls(413 if error.code == "too_large" else 422, cause, cure.rstrip(".?"))
        if isinstance(error, errors.ServerUnavailableError | errors.DeadlineError):
            cause = "the model server is busy or does not answer"
            return cls(503, cause, f"try again in a minute, or {ASK}")
        if isinstance(error, errors.OutputError | OSError):
            return cls(507, "the gateway cannot write to its disk", f"{ASK} to make room")
        if isinstance(error, errors.MonaiTritonError):
            return cls(502, "the model server could not do this", f"{ASK} to look at its log")
        return cls(500, "the gateway failed", f"{ASK} to look at its log")


def ambiguous_name() -> Refusal:
    """Return the refusal for a name that stands for several scans."""
    return Refusal(
        409,
        "different volumes were uploaded under this name and ID, and the gateway cannot tell whose call is whose",
        "set a new Client/User-ID in Slicer's settings for MONAI Label and connect again, "
        "or load the volume under another name",
    )
