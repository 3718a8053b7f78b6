"""The docs keep up with the code."""

import ast
import re

import pytest

import monai_triton
from monai_triton.core import VERSION
from monai_triton.core.findings import REFUSED, WARNED
from tests.stored.archives import RELEASES
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
TROUBLESHOOTING = (ROOT / "docs/reference/troubleshooting.md").read_text()


@pytest.fixture(scope="module")
def nodes():
    files = [file for part in ("client", "server") for file in (ROOT / part).rglob("*.py")]
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


def first_column(text):
    return {
        key
        for cell in re.findall(r"^\| (.*?) \|", text, re.M)
        for key in re.findall("`(.*?)`", cell)
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_python_reference_has_every_public_name():
    listed = re.findall(
        r"^::: monai_triton\.(\w+)", (ROOT / "docs/reference/python.md").read_text(), re.M
    )
    assert sorted(listed) == sorted(monai_triton.__all__)


def test_troubleshooting_quotes_real_messages(nodes):
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = first_column(TROUBLESHOOTING)
    assert len(quoted) > 30 and [key for key in quoted if key not in texts] == []


def test_every_finding_has_a_kind_and_is_explained_under_it(nodes):
    calls = [
        n
        for n in nodes
        if isinstance(n, ast.Call) and re.search(r"\bwarning$", ast.unparse(n.func))
    ]
    assert {call.args[0].value for call in calls} == {*REFUSED, *WARNED}
    refused, warned = TROUBLESHOOTING.split("## Refused scans")[1].split("## Warnings")
    assert first_column(refused) == set(REFUSED)
    assert first_column(warned) == set(WARNED)


def test_the_changelog_and_the_chart_name_this_version_and_each_earlier_one_is_stored():
    newest, *earlier = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)
    assert newest == VERSION and set(earlier) <= set(RELEASES)
    assert f"appVersion: {VERSION}\n" in (ROOT / "deploy/helm/monai-triton/Chart.yaml").read_text()
