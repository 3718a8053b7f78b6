"""The rules of docs/project/architecture.md that import-linter cannot hold."""

import ast
import re
from collections import Counter

import monai.transforms

from tests.support import ROOT

SOURCE = [
    file.relative_to(ROOT) for part in ("client", "server") for file in (ROOT / part).rglob("*.py")
]


def test_no_folder_has_more_than_12_modules():
    tests = [file.relative_to(ROOT) for file in (ROOT / "tests").rglob("*.py")]
    sizes = Counter(file.parent for file in (*SOURCE, *tests) if file.stem != "__init__")
    assert len(sizes) > 20 and {str(folder): n for folder, n in sizes.items() if n > 12} == {}


def test_no_two_public_classes_share_a_name():
    trees = [ast.parse((ROOT / file).read_text()) for file in SOURCE]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    counts = Counter(node.name for node in classes if not node.name.startswith("_"))
    assert len(counts) > 100 and [name for name, count in counts.items() if count > 1] == []


def test_only_the_plan_and_the_sources_know_monais_steps():
    names = {
        "_target_",
        *(name for name in dir(monai.transforms) if re.fullmatch("[A-Z].*d", name)),
    }
    names -= {name for name in names if not hasattr(monai.transforms, name[:-1] + "D")} - {
        "_target_"
    }

    def names_one(file):
        """In a string that is no docstring."""
        nodes = list(ast.walk(ast.parse((ROOT / file).read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = (n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings)
        return any(names & set(text.split()) for text in texts if isinstance(text, str))

    assert {file.parts[2] for file in SOURCE if names_one(file)} == {"plan", "sources"}


def test_the_tests_mirror_the_source():
    packages = {(file.parts[0], file.parts[2]) for file in SOURCE if len(file.parts) > 3}
    mirrors = {file.relative_to(ROOT).parts[1:3] for file in ROOT.glob("tests/*/*/**/test_*.py")}
    assert mirrors == packages
