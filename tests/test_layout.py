"""The rules of docs/architecture.md that import-linter cannot hold."""

from collections import Counter

from tests.support import ROOT

SOURCE = [
    file.relative_to(ROOT) for part in ("client", "server") for file in (ROOT / part).rglob("*.py")
]


def test_no_folder_has_more_than_12_modules():
    tests = [file.relative_to(ROOT) for file in (ROOT / "tests").rglob("*.py")]
    sizes = Counter(file.parent for file in (*SOURCE, *tests))
    assert len(sizes) > 20 and {str(folder): n for folder, n in sizes.items() if n > 12} == {}


def test_only_the_plan_and_the_sources_read_monais_dictionaries():
    readers = {file.parts[2] for file in SOURCE if "_target_" in (ROOT / file).read_text()}
    assert readers == {"plan", "sources"}


def test_the_tests_mirror_the_source():
    packages = {(file.parts[0], file.parts[2]) for file in SOURCE}
    mirrors = {file.parts[-3:-1] for file in (ROOT / "tests").glob("*/*/test_*.py")}
    assert len(mirrors) > 8 and mirrors <= packages
