import pytest

from attune.cohort.loader import load_cohort
from attune.cohort.options import DataOptions
from tests.support.scan_files import write_files


@pytest.fixture
def load_table(tmp_path):
    """Return a function that writes `text` to a CSV file and loads it as a cohort."""

    def load(text, *, labels=True, **options):
        path = tmp_path / "people.csv"
        path.write_bytes(text.encode())
        return load_cohort(path, DataOptions(**options), labels=labels)

    return load


@pytest.fixture
def load_directory(tmp_path):
    """Return a function that creates the empty files `names` and the files `texts`, and loads them."""

    def load(*names, texts=None, labels=True, incremental=False, **options):
        write_files(tmp_path, dict.fromkeys(names, "") | (texts or {}))
        return load_cohort(
            tmp_path, DataOptions(**options), labels=labels, allow_empty=True, incremental=incremental
        )

    return load
