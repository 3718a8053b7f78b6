import pytest

from tests.support.cohort import command


@pytest.fixture
def dataset(tmp_path):
    return tmp_path / "raw/Dataset007_Spleen"


@pytest.fixture
def export(tmp_path, dataset):
    """The command, from `tmp_path/out` to `dataset`."""

    def run(*arguments, to=dataset, **options):
        return command("export", tmp_path / "out", "-o", to, *arguments, **options)

    return run
