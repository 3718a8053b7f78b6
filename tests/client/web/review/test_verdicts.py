"""A verdict is stored only for a case that the user has seen and meant, in a real Chromium."""

import re
import signal

import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.parts.review import reviewing
from benchmarks.serve import wait_until
from tests.client.web.review.browsing import listed, pause, press, row, says, shows, stored
from tests.support.cohort import VOXEL_ML, edit_mask

pytestmark = pytest.mark.ci


def test_a_double_click_or_tap_gives_one_verdict_which_can_be_undone(review, tab):
    shows(page := tab(f"{review.url}#case=c06"), "c06")
    page.dblclick("#accept", delay=60)
    shows(page, "c01")
    page.keyboard.press("Space")  # the button that was clicked has not kept the focus
    page.keyboard.type("aa", delay=120)
    shows(page, "c04")
    assert stored(review.results) == {"c06": ["accepted"], "c01": ["accepted"]}
    says(page, "#last", "c01 was accepted")
    page.get_by_role("button", name="Undo Z").click()
    says(page, "#hint", "Undone: c01 has no verdict")
    expect(page.locator("#name")).to_have_text("c01")
    assert stored(review.results) == {"c06": ["accepted"], "c01": ["accepted", ""]}


def test_keys_in_a_menu_are_the_menus(review, tab):
    shows(page := tab(f"{review.url}#case=c06"), "c06")
    page.focus("#show")
    page.keyboard.press("r")
    expect(page.locator("#show")).to_have_value("rejected")
    says(page, "nav", "No case fits")
    pause(page)
    page.keyboard.press("a")  # the menu has kept the focus
    page.focus("#order")
    page.keyboard.press("a")
    pause(page)
    assert stored(review.results) == {}


def test_the_second_of_two_verdicts_is_refused_and_moving_on_skips_judged_cases(review, tab):
    first, second = (tab(f"{review.url}#case=c01") for _ in range(2))
    shows(first, "c01"), shows(second, "c01")
    first.keyboard.press("r")
    says(first, "#last", "c01 was rejected")
    second.keyboard.press("a")
    says(second, "#alert", "Not saved, for c01: it was rejected elsewhere")
    says(second, "#verdict", "rejected")
    assert stored(review.results) == {"c01": ["rejected"]}
    press(first, "ArrowRight", "c04")
    first.keyboard.press("r")
    says(first, "#last", "c04 was rejected")
    pause(second)
    press(second, "a", "c10")  # now that it has been told, it may
    assert stored(review.results) == {"c01": ["rejected", "accepted"], "c04": ["rejected"]}


def test_a_reason_goes_with_its_rejection_and_enter_does_not_end_it(review, tab):
    shows(page := tab(f"{review.url}#case=c06"), "c06")
    page.keyboard.press("r")
    says(page, "#hint", "Press N to give a reason")
    page.wait_for_timeout(1000)
    page.keyboard.type("nleaks\n")
    wait_until(lambda: stored(review.results, "note") == {"c06": ["leaks"]})
    pause(page)
    page.keyboard.type("a rib, unusual")
    page.keyboard.press("Escape")
    press(page, "ArrowRight", "c01")
    assert stored(review.results, "note") == {"c06": ["leaks", "leaks\na rib, unusual"]}
    assert stored(review.results) == {"c06": ["rejected"]}
    expect(page.locator("#note")).to_have_value("")


def test_a_reason_that_is_typed_without_n_leaves_the_rejection(review, tab):
    shows(page := tab(f"{review.url}#case=c06"), "c06")
    page.keyboard.press("r")
    says(page, "#last", "c06 was rejected")
    for count, reason in ((3, "at rib"), (5, "under")):
        page.wait_for_timeout(1600 if count > 3 else 700)
        shows(page, "c06")
        page.keyboard.type(reason)
        wait_until(lambda count=count: len(stored(review.results)["c06"]) == count)
        expect(page.locator("#verdict")).to_have_text("rejected")
    assert stored(review.results) == {"c06": ["rejected", "accepted", "rejected", "", "rejected"]}


def test_a_suspended_command_is_told_of_within_seconds(review, tab):
    shows(page := tab(f"{review.url}#case=c06"), "c06")
    review.process.send_signal(signal.SIGSTOP)
    try:
        page.keyboard.press("a")
        expect(page.locator("#alert")).to_contain_text("Not saved yet, for c06", timeout=6000)
        page.keyboard.press("r")
        says(page, "#hint", "still being saved")
        assert stored(review.results) == {}
    finally:
        review.process.send_signal(signal.SIGCONT)
    says(page, "#last", "c06 was accepted")
    expect(page.locator("#alert")).to_be_hidden()
    assert stored(review.results) == {"c06": ["accepted"]}


def test_a_key_that_can_do_nothing_says_why(review, tab):
    shows(page := tab(review.url), "c05")
    page.keyboard.press("a")
    says(page, "#hint", "c05 cannot be accepted: it has no mask")
    page.keyboard.press("ArrowLeft")
    says(page, "#hint", "the first case")
    page.route(re.compile("api/view.*c11"), lambda route: None)
    row(page, "c11").click()
    pause(page)
    page.keyboard.press("r")
    says(page, "#hint", "c11 is still loading")
    assert stored(review.results) == {}


def test_an_edit_has_one_volume_and_moves_no_row(twelve, tab):
    with reviewing(twelve) as (url, _):
        shows(page := tab(f"{url}#case=c10"), "c10")
        page.keyboard.press("ArrowUp")
        before, place = listed(page), page.locator("#place").text_content()
        page.evaluate(  # every pair of volumes that is ever shown together
            """() => new MutationObserver(() => (window.shownPairs ??= new Set()).add(
                ["facts", "labels"].map(id => document.getElementById(id).textContent
                .match(/[\\d.]+ ml/)?.[0]).filter(Boolean).join()))
                .observe(document.body, {subtree: true, childList: true})"""
        )
        voxels = edit_mask(twelve / "c10_mask.nii.gz", np.s_[2:22, 12:20, 2:18])
        volume = f"{voxels.sum() * VOXEL_ML:.1f} ml"
        says(page, "#labels", volume)
        says(page, "#facts", f"edited · {volume} · score outdated")
        says(page, "#hint", "Its mask has changed on disk")
        says(page, "#cases li[aria-selected]", volume)
        assert {len(set(pair.split(","))) for pair in page.evaluate("[...shownPairs]")} == {1}
        assert listed(page) == before and page.locator("#place").text_content() == place
        page.click("#rearrange")
        assert listed(page).index("c10") < before.index("c10")


@pytest.mark.slow
def test_held_keys_modifiers_and_typing_give_no_verdict(review, tab):
    shows(page := tab(f"{review.url}#case=c06"), "c06")
    for key in ("Control+a", "Alt+a", "Meta+a", "Shift+A", "Shift+R"):
        page.keyboard.press(key)
        pause(page)
    page.keyboard.type("the mask leaks, a lot", delay=120)
    says(page, "#hint", "That looks like typing")
    page.keyboard.type("/c\nar")  # the filter gives the keys back in the middle of a word
    page.wait_for_timeout(1600)
    assert stored(review.results) == {}
    for key, then in (("a", "c01"), ("Enter", "c04")):
        if key == "Enter":
            page.focus("#accept")
        page.keyboard.down(key)
        shows(page, then)
        pause(page)
        page.focus("#accept")
        page.keyboard.down(key)  # a repeat
        page.keyboard.up(key)
        pause(page)
    assert stored(review.results) == {"c06": ["accepted"], "c01": ["accepted"]}


@pytest.mark.slow
def test_a_note_right_after_an_accept_is_of_that_case(review, tab):
    shows(page := tab(f"{review.url}#case=c06"), "c06")
    page.route(re.compile("api/view.*c04"), lambda route: None)
    press(page, "a", "c01")
    page.keyboard.press("a")
    expect(page.locator("#name")).to_have_text("c04")
    page.keyboard.type("na cyst\n")
    wait_until(lambda: stored(review.results, "note") == {"c01": ["a cyst"]})


@pytest.mark.slow
def test_no_case_opens_with_its_mask_hidden(review, tab):
    shows(page := tab(f"{review.url}#case=c06"), "c06")
    page.keyboard.press("m")
    page.locator("#labels input").click()
    press(page, "ArrowRight", "c01")
    expect(page.locator("#mask")).to_be_checked()
    expect(page.locator("#labels input")).to_be_checked()


@pytest.mark.slow
def test_two_commands_refuse_each_others_verdicts_even_once_they_are_shown(review, tab):
    with reviewing(review.results) as (other, _):
        first, second = (tab(f"{url}#case=c01") for url in (review.url, other))
        shows(first, "c01"), shows(second, "c01")
        first.keyboard.press("r")
        says(second, "#verdict", "rejected")
        second.keyboard.press("u")
        says(second, "#alert", "it was rejected elsewhere")
        assert stored(review.results) == {"c01": ["rejected"]}
        second.wait_for_timeout(1500)
        second.keyboard.press("a")
        says(first, "#last", "c01 was accepted elsewhere, after your verdict")
        first.keyboard.press("z")
        says(first, "#alert", "it was accepted elsewhere")
        assert stored(review.results) == {"c01": ["rejected", "accepted"]}


@pytest.mark.slow
def test_undo_gives_the_earlier_verdict_back_but_renews_no_stale_one(twelve, tab):
    with reviewing(twelve) as (url, _):
        shows(page := tab(f"{url}#case=c11"), "c11")
        page.keyboard.press("a")
        says(page, "#hint", "That was the last case")
        for history in (["rejected", "accepted"], ["rejected", "accepted", "rejected", ""]):
            says(page, "#verdict", "accepted")
            if history[-1] == "":
                edit_mask(twelve / "c11_mask.nii.gz")
                says(page, "#verdict", "stale")
                shows(page, "c11")
            pause(page)
            page.keyboard.type("rz")  # while the verdict is on its way
            says(page, "#hint", "Undone")
            assert stored(twelve) == {"c11": ["accepted", *history]}
