import io

import ipykernel  # noqa: F401 (importing it makes no notebook)
import pytest

from monai_triton import counting


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_terminal_gets_a_bar_and_a_log_gets_none(monkeypatch, on_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: on_terminal
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr(counting, "_DELAY_S", 0)
    assert list(counting.counted("Scoring", "abc", 3)) == ["a", "b", "c"]
    assert ("Scoring" in stderr.getvalue()) == on_terminal
