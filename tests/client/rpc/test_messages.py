"""Which error a server's refusal becomes. Other tests provoke real ones."""

import pytest

from monai_triton import ScanError, ServerError, ServerUnavailableError
from monai_triton.core.errors import BusyError, UnreachableError
from monai_triton.rpc.connection import Endpoint
from monai_triton.rpc.protocols.messages import from_grpc

SERVER = Endpoint("grpcs", "localhost", 443)


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        ("INVALID_ARGUMENT", "too_large", ScanError),
        ("UNAVAILABLE", "unavailable", ServerUnavailableError),
        ("INVALID_ARGUMENT", "cancelled", ServerUnavailableError),  # HTTP has only 400 for it
        ("INTERNAL", "damaged", ServerError),
        ("INTERNAL", "out_of_memory", ServerError),
        ("INTERNAL", "internal", ServerError),
        ("INTERNAL", "of_a_later_release", ServerError),
        ("UNAVAILABLE", "of_a_later_release", ServerUnavailableError),
    ],
)
def test_a_code_decides_whatever_the_text_says(status, code, kind):
    text = "an unknown model of shared memory has no certificate of its resolution"
    error = from_grpc(SERVER, status, f"{text} [code: {code}]")
    assert (type(error), error.code) == (kind, code) and str(error).endswith(text)


@pytest.mark.parametrize(
    ("status", "text", "kind", "code"),
    [
        ("INVALID_ARGUMENT", "the scan holds NaN", ScanError, "refused"),
        ("UNAVAILABLE", "Exceeds maximum queue size", BusyError, "busy"),
        ("INTERNAL", "Stub process 'a_0_0' is not healthy.", ServerUnavailableError, "unavailable"),
        ("INTERNAL", "Failed to increase the shared memory pool", ServerError, "out_of_memory"),
        ("UNAVAILABLE", "DNS resolution failed", UnreachableError, "unavailable"),
        ("INTERNAL", "Received RST_STREAM", ServerUnavailableError, "unavailable"),
    ],
)
def test_without_a_code_the_text_decides(status, text, kind, code):
    error = from_grpc(SERVER, status, text)
    assert (type(error), error.code) == (kind, code)
