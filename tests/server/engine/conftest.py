import pytest

from monai_triton_server.plan.stored import Label
from tests.support.engine import changed


@pytest.fixture(scope="session")
def three_classes(spec):
    """The spleen's chains, around small windows and the network `uneven`."""
    return changed(
        spec,
        inferer=spec.inferer | {"roi_size": [16, 16, 16]},
        network=changed(spec.network, out_channels=3),
        labels=(Label(value=1, name="a"), Label(value=2, name="b")),
        keep_largest=False,
    )
