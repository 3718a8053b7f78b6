"""MONAI Label's build of OHIF in a real Chromium, on Orthanc. Its screenshots are left in `tmp_path`."""

import contextlib
import io
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pydicom
import pytest
import requests
from PIL import Image

from benchmarks.parts.review import chromium
from benchmarks.peers import Orthanc
from benchmarks.serve import wait_until
from tests.client.web.viewers import gateway, monai_label
from tests.support import dice, tool
from tests.support.dicom import posed, write_series

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def ohif(pacs):
    """The viewer and its archive under one origin, where that build expects them."""
    built = monai_label("endpoints/static/ohif")

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            file = built / path.partition("?")[0].removeprefix("/ohif").lstrip("/")
            return str(file if file.is_file() else built / "index.html")

        def do_GET(self):
            if not (asked := re.fullmatch(r"/proxy/dicom/\w+(/.*)", self.path)):
                return super().do_GET()
            accept = {"Accept": self.headers["Accept"]}
            reply = requests.get(f"{pacs.url}/dicom-web{asked[1]}", headers=accept)
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers.get("Content-Type", "text/plain"))
            self.end_headers()
            return self.wfile.write(reply.content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def pictures(page):
    """Of the axial, the sagittal and the coronal plane."""
    views = page.locator("canvas.cornerstone-canvas").all()
    return [np.asarray(Image.open(io.BytesIO(v.screenshot())).convert("RGB"), int) for v in views]


def is_white(picture):
    return picture.min(-1) > 128


def is_spleen_coloured(picture):
    red, green, blue = np.moveaxis(picture, -1, 0)
    return (red > green + 10) & (blue > green + 10)


@pytest.mark.parametrize(("pose", "keyed"), [("supine", False), ("feet first", True)])
def test_a_model_is_run_and_its_mask_lies_on_what_it_found(server, pose, keyed, tmp_path):
    # Three bright arms of different lengths cross the three middle planes, off every axis.
    voxels = np.full((63, 55, 41), -60, np.int16)
    voxels[8:40, 8:16, 26:34] = voxels[8:18, 8:34, 26:34] = voxels[8:18, 8:16, 16:34] = 240
    files = write_series(voxels, posed(pose, voxels.shape).affine, tmp_path / "ct")
    study = pydicom.dcmread(files[0]).StudyInstanceUID
    tool("Orthanc")
    with contextlib.ExitStack() as stack:
        pacs = stack.enter_context(Orthanc(tmp_path / "pacs"))
        pacs.hold(files)
        viewer = stack.enter_context(ohif(pacs))
        options = (f"--pacs={pacs.url}/dicom-web", f"--allow-origin={viewer}")
        url = stack.enter_context(gateway(server.grpc_url, tmp_path / "gateway", *options))
        if keyed:
            url += f"/{(tmp_path / 'gateway/data/gateway.key').read_text().strip()}/"
        browser = stack.enter_context(chromium(tool("chromium")))
        page = browser.new_page(viewport={"width": 1500, "height": 800})
        page.set_default_timeout(120_000)
        page.route(
            lambda to: not to.startswith((viewer, url, "blob:")), lambda route: route.abort()
        )
        page.goto(f"{viewer}/ohif/monai-label?StudyInstanceUIDs={study}")
        page.get_by_text("Confirm and Hide").click()

        def seen(kind):
            planes = [kind(picture) for picture in pictures(page)]
            return len(planes) == 3 and all(plane.sum() > 1000 for plane in planes) and planes

        bright = wait_until(lambda: seen(is_white), 120)
        page.locator("#monailabelServerURL").fill(url)
        page.locator(".settingsTable button").click()
        page.locator(".modelSelector select").first.select_option("bright")
        page.wait_for_timeout(3000)  # the plugin makes its segments after a delay of its own
        page.locator(".modelSelector .actionButton").first.click()
        marked = wait_until(lambda: seen(is_spleen_coloured), 120)
        page.screenshot(path=tmp_path / "ohif.png")
    for scan, mask in zip(bright, marked, strict=True):
        assert dice(scan, mask) > 0.85
        assert dice(scan, mask[::-1]) == dice(scan, mask[:, ::-1]) == 0
