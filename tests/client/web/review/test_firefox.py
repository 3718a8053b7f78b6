"""The main jobs in a real Firefox: name a reader, draw, reload, save, and judge."""

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.wait import WebDriverWait

from benchmarks.parts.review import reviewing
from tests.client.web.review.browsing import PLANES, as_pixels
from tests.client.web.review.landmarks import (
    LINES,
    OBLIQUE,
    find,
    marked_scan,
    voxels_of,
    with_lines,
)
from tests.support import save_nifti, tool
from tests.support.study import column

pytestmark = pytest.mark.ci


@pytest.fixture
def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = tool("firefox-esr")
    options.add_argument("--headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(tool("geckodriver"))) as driver:
        driver.set_window_size(1300, 850)
        yield driver


def test_the_main_jobs(bright, firefox, tmp_path):
    def one(selector):
        return WebDriverWait(firefox, 30).until(lambda d: d.find_element("css selector", selector))

    def says(selector, text):
        WebDriverWait(firefox, 30).until(lambda _: text in one(selector).text)

    def drag(*places):
        chain = ActionChains(firefox, duration=0)
        mouse = chain.w3c_actions.pointer_action
        mouse.move_to_location(*map(int, places[0])).pointer_down()
        for place in places[1:]:
            mouse.move_to_location(*map(int, place))
        mouse.pointer_up()
        chain.perform()

    def with_control(key):
        ActionChains(firefox).key_down(Keys.CONTROL).send_keys(key).key_up(Keys.CONTROL).perform()

    phantom, out = marked_scan(OBLIQUE), tmp_path / "out"
    for name in "ab":
        save_nifti(phantom, tmp_path / f"scans/{name}.nii.gz")
    bright(tmp_path / "scans", "-o", out)
    with reviewing(out) as (url, _):
        firefox.get(url)
        one("#naming[open] input").send_keys("Anna", Keys.ENTER)
        one("[data-shown=a]")
        canvases = {plane: one(f"#{plane} canvas") for plane in PLANES}
        found = find(
            {
                p: (as_pixels(c.screenshot_as_png), (c.rect["x"], c.rect["y"]))
                for p, c in canvases.items()
            }
        )
        one("#size").clear()
        one("#size").send_keys("1", Keys.ENTER)
        one("[data-tool=brush]").click()
        for line in LINES:
            drag(*(found[end][1] for end in line))
        one("[data-tool=outline]").click()
        drag(*(found[LINES[2][0]][1] + step for step in ((-60, -60), (60, -60), (0, 60))))
        says("#unsaved", "ml")
        outlined = one("#unsaved").text
        with_control("z")
        one("[data-tool=remove]").click()
        drag(found[LINES[0][0]][1])
        says("#hint", "Removed 0.1 ml")
        with_control("z")
        assert outlined != one("#unsaved").text == "Unsaved: +0.3 ml"
        one("[data-strokes=kept]")
        firefox.refresh()
        says("#hint", "drawn earlier")
        with_control("s")
        says("#facts", "edited by Anna")
        number = one("#axial input").get_property("value")
        origin = ScrollOrigin.from_element(one("#axial canvas"))
        ActionChains(firefox).scroll_from_origin(origin, 0, 100).perform()
        WebDriverWait(firefox, 30).until(
            lambda _: one("#axial input").get_property("value") != number
        )
        firefox.save_screenshot(tmp_path / "firefox.png")
        one("#accept:enabled").click()
        one("[data-shown=b]")
        ActionChains(firefox).send_keys("r").perform()
        says("#last", "b was rejected")
    assert np.array_equal(voxels_of(out / "a_mask.nii.gz"), with_lines(phantom.spleen))
    assert column(out, "verdict_by_Anna") == {"a": "accepted", "b": "rejected"}
