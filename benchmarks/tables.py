"""Results as Markdown, and their place in a page of the docs."""

import importlib.metadata
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """In Markdown."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def duration(seconds: float) -> str:
    """In ms or s, whichever reads better."""
    return f"{seconds * 1000:.0f} ms" if seconds < 0.1 else f"{seconds:.2f} s"


def gigabytes(size: float) -> str:
    """Of 10^9 bytes."""
    return f"{size / 1e9:.2f} GB"


def machine() -> str:
    """The hardware and the versions, in one line."""
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return (
        f"{processor[1] if processor else 'Unknown processor'}, {len(os.sched_getaffinity(0))} "
        f"cores, {gpu}; torch {torch.__version__}, MONAI {importlib.metadata.version('monai')}, "
        "the embedded Triton 24.10."
    )


class Results:
    """Prints each section, keeps it in `folder`, and puts it between the page's markers."""

    def __init__(self, folder: Path, page: Path | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file, self._page = folder / "results.md", page
        self._file.write_text("")

    def add(self, name: str, text: str) -> None:
        """`name` is that of the page's markers."""
        print(f"\n{text}\n", flush=True)
        with self._file.open("a") as file:
            file.write(f"## {name}\n\n{text}\n\n")
        if self._page:
            start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
            before, rest = self._page.read_text().split(start)
            self._page.write_text(f"{before}{start}{text}\n{end}{rest.split(end)[1]}")
