"""NiiVue's script, from its makers' npm package (BSD-2-Clause).

The build hook runs this file before anything is installed, so it imports only from Python itself.
"""

import contextlib
import hashlib
import io
import os
import tarfile
import urllib.request
from pathlib import Path

VERSION = "0.69.0"
FILE = Path(__file__).with_name("static") / "niivue.umd.js"
_PACKAGE_SHA256 = "6e9a6a471b428eb3b258a0086beca9187d95e43a781a39e8a519c6da246af485"
_SCRIPT_SHA256 = "47b896b77ec4a5be3ef1949c33ad393b6f45629921f326c279000bcf51bdb4af"
_MAX_BYTES = 2**24


def script() -> bytes:
    """Return the installed script, or else download it and try to keep it. Raises `OSError`."""
    with contextlib.suppress(OSError):
        if hashlib.sha256(content := FILE.read_bytes()).hexdigest() == _SCRIPT_SHA256:
            return content
    registry = os.environ.get("NPM_CONFIG_REGISTRY", "https://registry.npmjs.org").rstrip("/")
    url = f"{registry}/@niivue/niivue/-/niivue-{VERSION}.tgz"
    with urllib.request.urlopen(url, timeout=20) as reply:
        package = reply.read(_MAX_BYTES)
    if hashlib.sha256(package).hexdigest() != _PACKAGE_SHA256:
        raise OSError(f"{url} does not have the pinned SHA-256")
    with tarfile.open(fileobj=io.BytesIO(package)) as archive:
        member = archive.extractfile(f"package/dist/{FILE.name}")
        assert member
        content = member.read()
    with contextlib.suppress(OSError):
        FILE.write_bytes(content)
    return content
