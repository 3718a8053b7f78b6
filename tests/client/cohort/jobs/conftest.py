"""Six scans, and jobs that run in this process, in any order or side by side."""

import contextlib

import pytest

from monai_triton import Client, segment_cohort
from monai_triton.cohort.record.folder import presence
from tests.support import save_nifti
from tests.support.cohort import block


@pytest.fixture
def six(tmp_path):
    """Dealt out to two jobs, c0, c2 and c4 are the first one's."""
    for seed in range(6):
        save_nifti(block(seed), tmp_path / f"six/c{seed}.nii.gz")
    return tmp_path / "six"


@pytest.fixture
def sent(monkeypatch):
    """Has an entry for each scan that goes to the server."""
    scans, real = [], Client.segment
    monkeypatch.setattr(Client, "segment", lambda *a, **k: scans.append(a[1]) or real(*a, **k))
    return scans


@pytest.fixture
def at_work(bright_client, tmp_path):
    """Starts a job into `tmp_path/out`, which has done a case, and ends when its block does."""

    @contextlib.contextmanager
    def job(*scans, **options):
        rows = segment_cohort(bright_client, *scans, out=tmp_path / "out", **options)
        with contextlib.closing(rows):
            next(rows)
            yield rows
            list(rows)

    return job


@pytest.fixture
def far_apart(monkeypatch):
    """As on nodes whose locks do not reach each other, but with less patience."""
    monkeypatch.setattr(presence, "_try_lock", lambda *_, **__: True)
    monkeypatch.setattr(presence, "_BEAT_S", 0.05)
    return lambda: monkeypatch.setattr(presence, "_SILENCE_S", 0.3)
