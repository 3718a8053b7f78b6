import contextlib
import functools
import json

import pytest

from tests.stored.archives import RELEASES, home_of, unpack
from tests.support import serving, snapshot
from tests.support.cohort import command


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def stored(release):
    """All that the release stored, in the place where it was made."""
    with home_of(release) as home:
        yield unpack(release, home)


@pytest.fixture
def seen(stored):
    """What the release's own commands and Python API said."""
    return json.loads((stored / "seen.json").read_text())


@pytest.fixture(scope="package")
def servers(tmp_path_factory):
    """Starts today's server on a release's repository, and sees that nothing in that changes."""
    before = {}

    with contextlib.ExitStack() as stack:

        @functools.cache
        def started(release):
            models = unpack(release, tmp_path_factory.mktemp("stored")) / "models"
            before[models] = snapshot(models)
            return stack.enter_context(serving(models))

        yield started
    assert all(files.items() <= snapshot(models).items() for models, files in before.items())


@pytest.fixture
def served(servers, release):
    return servers(release)


@pytest.fixture
def bright(served):
    """`monai-triton segment`, with the very model that made the stored results."""
    fixed = ("segment", "--url", served.grpc_url, "--model", "bright")
    return lambda *arguments, **options: command(*fixed, *arguments, **options)
