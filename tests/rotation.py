"""`pytest --for-seconds N` runs as many tests as start in that time, from a place that the commit picks.

CI gives it the slow tests, so that each of them runs now and then.
"""

import subprocess
import time

import pytest


def pytest_addoption(parser):
    parser.addoption("--for-seconds", type=float, help="run only the tests that start in this time")


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if (seconds := session.config.getoption("for_seconds")) is None or session.testsfailed:
        return None
    commit = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout
    first, deadline = int(commit or "0", 16) % len(session.items), time.monotonic() + seconds
    tests = session.items[first:] + session.items[:first]  # neighbours share their fixtures
    for test, following in zip(tests, [*tests[1:], None], strict=True):
        if time.monotonic() > deadline:
            break
        test.ihook.pytest_runtest_protocol(item=test, nextitem=following)
    return True
