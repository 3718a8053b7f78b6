import json
import re
import shutil
from types import SimpleNamespace

import pytest

from benchmarks.parts.review import chromium, reviewing
from tests.client.web.review.browsing import write_twelve
from tests.support import tool
from tests.support.cohort import command

OURS = r"http://127.0.0.1:|data:|blob:|file:"


@pytest.fixture(scope="package")
def browser():
    with chromium(tool("chromium")) as started:
        yield started


@pytest.fixture
def tab(browser):
    """Opens a URL. No script may fail, and no request may go to another host."""
    faults, contexts = [], []

    def opened(url, reader=""):
        """With None for the `reader`, the page asks for a name."""
        # Each has a window of its own, since a tab behind another draws once a second.
        contexts.append(context := browser.new_context(viewport={"width": 1200, "height": 700}))
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("request", lambda r: re.match(OURS, r.url) or faults.append(r.url))
        page = context.new_page()
        if reader is not None:
            page.add_init_script(f"sessionStorage.reader ??= {json.dumps(reader)}")
        page.goto(url)
        return page

    yield opened
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture(scope="package")
def scored(server, tmp_path_factory):
    top = tmp_path_factory.mktemp("twelve")
    given = ("--manifest", write_twelve(top), "-o", top / "results")
    command("segment", *given, "--url", server.grpc_url, "--model=bright", status=1)
    command("evaluate", top / "results", status=None)
    return top


@pytest.fixture
def twelve(scored, tmp_path):
    """The results of a copy of the study, which the test may change."""
    return shutil.copytree(scored, tmp_path / "study") / "results"


@pytest.fixture(scope="package")
def running(scored, tmp_path_factory):
    results = shutil.copytree(scored, tmp_path_factory.mktemp("shared") / "study") / "results"
    with reviewing(results) as (url, process):
        yield SimpleNamespace(results=results, url=url, process=process)


@pytest.fixture
def review(running):
    """One `review` of the study for all tests that give only verdicts, with none yet."""
    shutil.rmtree(running.results / "verdicts", ignore_errors=True)
    return running
