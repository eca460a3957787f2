import multiprocessing
from pathlib import Path

import numpy as np

from harness.config import DataConfig
from harness.data.cache import DiskCache

FILE = Path("cache/cache-1.sqlite")


def fill(keys, megabytes=1):
    """Looks each key up in a new cache, checks its value, and returns those that it computed."""
    cache, computed = DiskCache(DataConfig(cache_dir="cache", cache_gb=megabytes / 1024)), []

    def compute(key):
        computed.append(key)
        return np.full(2000, key)

    for key in keys:
        assert (cache.get(key, lambda key=key: compute(key)) == key).all()
    return computed


def test_a_full_cache_stays_within_its_limit_and_gives_way_to_a_newer_run():
    fill(range(200))
    assert FILE.stat().st_size <= 2**20
    assert fill(range(40)) == []
    fill(range(1000, 1040))
    assert fill(range(1000, 1040)) == []
    fill([1], megabytes=0.5)
    assert FILE.stat().st_size <= 2**19


def test_damage_is_a_miss():
    fill(range(20))
    FILE.write_bytes(FILE.read_bytes().replace(np.full(9, 7).tobytes(), bytes(72)))
    assert fill(range(20)) == [7]
    FILE.write_bytes(b"junk" * 5000)
    assert fill(range(20)) == list(range(20))
    assert fill(range(20)) == []


def test_a_folder_that_cannot_be_made_only_warns(caplog):
    Path("cache").write_text("a file")
    assert fill([1, 1]) == [1, 1]
    assert "data.cache_dir" in caplog.text


def test_parallel_jobs_share_it():
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map(fill, [list(range(50))] * 6)
    fill(range(50))
    assert fill(range(50)) == []
