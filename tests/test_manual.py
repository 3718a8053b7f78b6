"""The manual's commands and programs run, and print what it shows.

A block of `sh` or `python` is run, and the `text` block after it is what it must print.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.parts.review import chromium
from benchmarks.serve import FREE_PORTS, wait_until
from tests.client.web.review.browsing import listed, pause, press, says, shows
from tests.support import ROOT, tool

NUMBER = r"-?\d+(?:\.\d+)?(?:e-\d+)?"
NEW_TERMINAL = "source .venv/bin/activate"


def examples(page):
    """Each block's language, its code, and the output that follows it."""
    block = r"^```(sh|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?"
    return re.findall(block, (ROOT / "docs" / page).read_text(), re.S | re.M)


def comparable(output):
    """Its lines in order of their text, without what differs from run to run."""
    for varying in (
        r"^\[\d/\d, ETA [\d:]+\] ",
        r"\S*(?=/tutorial/)",
        r"(?<=127\.0\.0\.1:)\S+|(?<=port )\d+",
        r"(?<=Worst by Dice:).*",  # two of the cases are all but tied
    ):
        output = re.sub(varying, "", output, flags=re.M)
    return "\n".join(sorted(" ".join(line.split()) for line in output.splitlines()))


def assert_as_shown(printed, shown):
    """Another CPU may round a few voxels the other way."""
    printed, shown = comparable(printed), comparable(shown)
    assert re.sub(NUMBER, "#", printed) == re.sub(NUMBER, "#", shown)
    for found, stated in zip(re.findall(NUMBER, printed), re.findall(NUMBER, shown), strict=True):
        decimals = len(stated.partition(".")[2])  # volumes have 1 or 2, and Dice 3 or more
        leeway = 0 if stated.isdigit() else 0.15 if decimals in (1, 2) else 0.002
        assert float(found) == pytest.approx(float(stated), abs=leeway), printed


class Terminal:
    """Runs blocks as a reader would, except that the servers take free ports."""

    def __init__(self, clone):
        self.clone = self.folder = clone
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.variables = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}

    def run(self, language, code):
        if code.startswith(NEW_TERMINAL):
            self.folder = self.clone
        code = code.replace("grpc://localhost:8001", self.variables.get("MONAI_TRITON_URL", ""))
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        ended = subprocess.run(
            command,
            cwd=self.folder,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert ended.returncode == 0, ended.stdout
        self.folder = self.folder.joinpath(*re.findall(r"^cd (\S+)", code, re.M))
        return ended.stdout

    @contextlib.contextmanager
    def running(self, *words):
        """Gives the command's first line, and ends it with Ctrl-C."""
        log = self.clone / f"{words[1]}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                words, cwd=self.folder, env=self.variables, stdout=file, stderr=file
            )
        try:
            wait_until(lambda: "\n" in log.read_text() or process.poll() is not None, 300)
            yield log.read_text()
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(180)


def review_as_the_tutorial_says(url, picture):
    with chromium(tool("chromium")) as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.goto(url)
        page.fill("#typed-name", "Anna")
        page.keyboard.press("Enter")
        shows(page, "003")
        page.screenshot(path=picture)
        page.keyboard.press("r")
        pause(page)
        page.keyboard.press("n")
        page.keyboard.type("cut off")
        page.keyboard.press("Enter")
        page.keyboard.press("Escape")
        pause(page)
        _, *others = listed(page)
        for key, case in zip(("ArrowRight", "a", "a"), others, strict=True):
            press(page, key, case)
            pause(page)
        page.keyboard.press("a")
        says(page, "body", "4 of 4 reviewed")
        expect(page.locator("body")).not_to_contain_text("Not saved yet")


@pytest.mark.ci
def test_the_tutorial_and_then_the_python_guide(tmp_path):
    """It leaves the tutorial's two pictures in `tmp_path`."""
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    terminal, blocks = (
        Terminal(tmp_path),
        examples("start/tutorial.md") + examples("guides/python.md"),
    )
    assert len(blocks) > 10
    with contextlib.ExitStack() as at_the_end:
        for language, code, shown in blocks:
            if code.startswith("monai-triton-server serve"):
                printed = at_the_end.enter_context(terminal.running(*code.split(), *FREE_PORTS))
                terminal.variables["MONAI_TRITON_URL"] = re.search(r"grpc://\S+", printed)[0]
            elif code.startswith("monai-triton review"):
                with terminal.running(*code.split()) as printed:
                    url = re.search(r"http://\S+", printed)[0]
                    review_as_the_tutorial_says(url, tmp_path / "tutorial-review.png")
            else:
                printed = terminal.run(language, code)
            assert_as_shown(printed, shown)


@pytest.mark.ci
def test_the_guide_to_a_study(tmp_path):
    """It leaves the guide's figure in `tmp_path`. Three dots stand for any text."""
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    terminal, blocks = Terminal(tmp_path), examples("guides/study.md")
    assert len(blocks) > 8
    for language, code, shown in blocks:
        printed = terminal.run(language, code)
        if "..." in shown:
            pieces = (re.escape(piece.strip()) for piece in shown.split("..."))
            assert re.fullmatch(".*".join(pieces), printed.strip(), re.S), printed
        elif shown:
            assert_as_shown(printed, shown)
    study = tmp_path / "study"
    assert (study / "spleen.png").read_bytes().startswith(b"\x89PNG")
    assert list(study.glob("comparison/plots/*bland_altman.svg"))
    assert len(list(study.glob("Dataset001_Spleen/labelsTr/*"))) == 8


def test_the_page_on_coordinates(tmp_path):
    blocks = examples("concepts/coordinates.md")
    assert len(blocks) == 2
    for language, code, shown in blocks:
        assert Terminal(tmp_path).run(language, code) == shown


def test_the_tutorial_and_the_guides_stay_short():
    pages = [*ROOT.glob("docs/start/*.md"), *ROOT.glob("docs/guides/*.md")]
    assert 1000 < sum(len(page.read_text().split()) for page in pages) < 9000
