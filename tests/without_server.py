"""`pytest --without-server` leaves out the tests that need Triton. `make test-quick` uses it."""

import subprocess

import pytest


def pytest_addoption(parser):
    parser.addoption("--without-server", action="store_true", help="run no test that needs Triton")


def pytest_collection_modifyitems(config, items):
    if config.getoption("without_server"):
        served = [test for test in items if "server" in test.fixturenames]
        config.hook.pytest_deselected(items=served)
        items[:] = [test for test in items if "server" not in test.fixturenames]


def starts_triton(command):
    words = [str(word) for word in command] if isinstance(command, list | tuple) else [""]
    if words[0].endswith("monai-triton-server"):
        return bool({"serve", "run", "demo"} & set(words[1:2]))
    return any(word.endswith(("bin/tritonserver", "embedded/watchdog.py")) for word in words)


@pytest.fixture(scope="session", autouse=True)
def skip_where_triton_would_start(request):
    """Some tests start a server of their own, which only shows when they run."""
    start = subprocess.Popen.__init__

    def start_unless_triton(process, args, *more, **options):
        if starts_triton(args):
            pytest.skip("it starts Triton")
        start(process, args, *more, **options)

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("without_server"):
            patch.setattr(subprocess.Popen, "__init__", start_unless_triton)
        yield
