import pytest

from cache_support import program_cache


@pytest.fixture
def cache(tmp_path):
    with program_cache(tmp_path / "torch's cache") as watched:
        yield watched
