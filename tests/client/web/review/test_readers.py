"""Several readers of one study, each in a real Chromium."""

import json
import os
import subprocess
import sys

import pytest
import requests
from playwright.sync_api import expect

from benchmarks.nnunet.programs import ORACLES
from benchmarks.parts.review import reviewing
from tests.client.cohort.record import judging
from tests.client.web.review.browsing import listed, row, says, shows, stored
from tests.client.web.review.landmarks import save, voxels_of
from tests.client.web.review.test_routes import say
from tests.server.sources.oracles import require_oracles
from tests.support import run
from tests.support.cohort import command
from tests.support.study import column

pytestmark = pytest.mark.ci
CASES = ["c01", "c02", "c03", "c04", "c06", "c07"]
SAID = {"Anna": "aaarra", "<b>Ben</b>": "aarrrr"}
WORDS = {"a": "accepted", "r": "rejected"}


def scikit_learns_kappa(*verdicts):
    require_oracles()
    script = (
        "import sys, sklearn.metrics as m; print(m.cohen_kappa_score(*map(list, sys.argv[1:])))"
    )
    env = os.environ | {"PYTHONPATH": str(ORACLES)}
    return float(subprocess.check_output([sys.executable, "-c", script, *verdicts], env=env))


def test_two_readers_at_once_their_kappa_and_a_settlement(twelve, tab):
    anna, ben = SAID
    with (
        reviewing(twelve) as (url, _),
        reviewing(twelve, 0, "--reader", ben, "--blind") as (other, _),
    ):
        pages = {anna: tab(url, None), ben: tab(other, None)}
        page = pages[anna]
        page.fill("#typed-name", "?!")
        page.keyboard.press("Enter")
        says(page, "#name-error", "needs a letter or a digit")
        page.fill("#typed-name", " Anna ")
        page.keyboard.press("Enter")
        for number, case in enumerate(CASES):
            for own in pages.values():
                row(own, case).click()
            for own in pages.values():
                shows(own, case)
            for name, own in pages.items():
                own.keyboard.press(SAID[name][number])
            for name, own in pages.items():
                says(own, "#last", f"{case} was {WORDS[SAID[name][number]]}")
        kappa = scikit_learns_kappa(*SAID.values())
        says(page, "#show-agreement", f"Kappa {kappa:.3f} · 2 to settle")
        (pair,) = requests.get(f"{url}api/cases").json()["agreement"]
        assert pair["kappa"] == pytest.approx(kappa, abs=1e-12)
        page.click("#show-agreement")
        expect(page.locator("#pairs li button")).to_have_text(["c03", "c07"])
        page.screenshot(path=twelve.parent / "agreement.png")
        page.locator("#pairs button").first.click()
        shows(page, "c03")
        says(page, "#others", f"{ben}: rejected")
        page.get_by_text("Settle as rejected").click()
        says(page, "#others", "Settled as rejected by Anna")
        says(page, "#show-agreement", f"Kappa {kappa:.3f} · 1 to settle")
        page.select_option("#show", "disputed")
        assert listed(page) == ["c07"] and not page.locator("b").count()
        assert "Anna" not in pages[ben].content()
    for name, keys in SAID.items():
        assert [column(twelve, f"verdict_by_{name}")[c] for c in CASES] == [WORDS[k] for k in keys]
    verdicts = [column(twelve, "verdict")[case] for case in CASES]
    assert verdicts == [*["accepted"] * 2, *["rejected"] * 3, "disputed"]


@pytest.mark.slow
def test_a_third_reader_finds_the_disputes_and_corrects_and_settles_them_for_export(twelve, tab):
    for case, verdicts in {"c01": "aa", "c02": "ar", "c03": "ar", "c04": "rr"}.items():
        for reader, key in zip(("", "Ben"), verdicts, strict=True):
            judging.say(twelve, case, reader, WORDS[key])
    before = voxels_of(twelve / "c02_mask.nii.gz")
    with reviewing(twelve) as (url, _):
        page = tab(url, None)
        page.wait_for_selector("#naming[open]")
        for _ in range(3):
            page.keyboard.press("Escape")
        page.fill("#typed-name", "Typo")
        page.keyboard.press("Enter")
        page.get_by_text("Reader: Typo").click()
        page.keyboard.type("Cy\n")
        says(page, "#reader", "Reader: Cy")
        for show, cases in {"accepted": ["c01"], "rejected": ["c04"]}.items():
            page.select_option("#show", show)
            assert listed(page) == cases
        page.select_option("#show", "disputed")
        row(page, "c02").click()
        shows(page, "c02")
        page.click("[data-tool=eraser]")
        page.click("#axial canvas")
        save(page)
        says(page, "#others", "Ben: rejected (stale)")
        says(page, "#show-agreement", "Kappa 0.200 · 2 to settle")
        page.get_by_text("Settle as accepted").click()
        says(page, "#show-agreement", "Kappa 0.200 · 1 to settle")
    assert column(twelve, "settled_by")["c02"] == column(twelve, "edited_by")["c02"] == "Cy"
    command("export", twelve, "-o", out := twelve.parent / "set", "--accepted")
    assert sorted(os.listdir(out / "labelsTr")) == ["c01.nii.gz", "c02.nii.gz"]
    after = voxels_of(twelve / "c02_mask.nii.gz")
    assert voxels_of(out / "labelsTr/c02.nii.gz").sum() == after.sum() < before.sum()


def test_a_blind_page_is_sent_nothing_that_it_must_hide(twelve):
    def everything(url):
        listing = requests.get(f"{url}api/cases?reader=Ben").json()
        (entry,) = [entry for entry in listing["cases"] if entry["id"] == "c07"]
        asked = {"case": "c07", "state": entry["state"], "reader": "Ben"}
        return json.dumps([listing, requests.get(f"{url}api/view", asked).json()]), asked

    secrets = ["rejected", "too small", "Dice", "Basel", "labels/c07", "scans/c07", '"poor"']
    with reviewing(twelve) as (url, _), reviewing(twelve, 0, "--blind") as (blind, _):
        before = everything(blind)[0]
        say(twelve, "c07", "rejected", "too small")
        assert [secret for secret in secrets if secret not in everything(url)[0]] == []
        sent, asked = everything(blind)
        assert [secret for secret in secrets if secret in sent] == [] and sent == before
        assert requests.get(f"{blind}api/volume", asked | {"name": "reference"}).status_code == 404
        said = asked | {"verdict": "accepted"}
        reply = requests.post(f"{blind}api/verdicts?reader=Ben", json=said)
        assert reply.ok and "rejected" not in reply.text and "too small" not in reply.text
        assert not requests.post(f"{blind}api/verdicts", json=said | {"settles": True}).ok
    assert stored(twelve) == {"c07": ["rejected", "accepted"]}


def test_a_name_that_cannot_be_one_is_refused_at_once(twelve):
    said = run("monai-triton", "review", twelve, "--reader", "a\nb", status=2)
    assert "control character" in said.stderr
