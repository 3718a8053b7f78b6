"""What is said while the user waits."""

from types import SimpleNamespace

from monai_triton import Progress
from monai_triton.cli import bar


def test_the_time_before_the_first_call_is_no_wait_for_a_busy_model(monkeypatch):
    now, said = [0.0], []
    monkeypatch.setattr(bar, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(bar, "note", lambda text: said.append(now[0]))
    tell = bar.tell_of_waiting()
    for now[0] in (60, 61, 70, 80):
        tell(Progress(0, None))
    assert said == [70]
