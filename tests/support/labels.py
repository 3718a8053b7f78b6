"""Results with any labels, and TotalSegmentator's own names and codes as a reference."""

import ast
import csv
import functools

import numpy as np

from monai_triton import Segmentation
from tests.support import ROOT, lacking


def relabelled(result, mask, names, scan=None):
    """The result with another mask, whose values from 1 have these names."""
    (first,) = result.report["labels"]
    labels = [
        first | {"name": name, "value": value, "voxels": int(np.count_nonzero(mask == value))}
        for value, name in enumerate(names, 1)
    ]
    return Segmentation(mask, result.report | {"labels": labels}, None, scan or result._scan)


def _totalsegmentator_text(name):
    file = ROOT / "build/oracles/totalsegmentator" / name
    if not file.exists():
        lacking("TotalSegmentator is not installed; run `make oracles`")
    return file.read_text()


@functools.cache
def totalsegmentator_tasks():
    """By task: its labels' names by their values. Its module is read, and not run."""
    body = ast.parse(_totalsegmentator_text("map_to_binary.py")).body
    assigned = {ast.unparse(n.targets[0]): n.value for n in body if isinstance(n, ast.Assign)}
    return ast.literal_eval(assigned["class_map"])


def totalsegmentator_names(task):
    """In the order of their values."""
    return list(totalsegmentator_tasks()[task].values())


def totalsegmentator_codes():
    """By name: the values of its category, type, type's modifier, region and region's modifier."""
    text = _totalsegmentator_text("resources/totalsegmentator_snomed_mapping.csv")
    return {
        row["Structure"]: tuple(cell for key, cell in row.items() if key.endswith(".CodeValue"))
        for row in csv.DictReader(text.splitlines())
    }
