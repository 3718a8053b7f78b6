"""Keep one request from ending Triton. The container runs this with the client alone.

curl and urllib label any body as a URL-encoded form. Triton's HTTP library then parses it on the
stack, which a body over 4 MiB overflows, and Triton never reads the outcome. No flag turns that
off, and no stack holds every body. So the server runs from a copy of its program in which that
content type is spelled in a way that no header can be.
"""

from pathlib import Path

_FORM = b"application/x-www-form-urlencoded\0"
_NO_HEADER = _FORM.replace(b"/", b"\n")


def blind_to_forms(program: Path, folder: Path) -> Path:
    """Return a patched copy of `tritonserver` in `folder`, or the program if it parses no forms."""
    content = program.read_bytes()
    if _FORM not in content:
        return program
    (copy := folder / "bin" / program.name).parent.mkdir()
    copy.write_bytes(content.replace(_FORM, _NO_HEADER))
    copy.chmod(0o755)
    (folder / "lib").symlink_to(program.resolve().parents[1] / "lib")  # it looks there
    return copy
