import os
import time

import pytest
from data_helpers import pair, prepared

from preftune.core.errors import InputError
from preftune.core.eviction import use_and_evict
from preftune.scoring.cache import ScoreCache


def age(path, hours):
    os.utime(path, (time.time() - hours * 3600,) * 2)
    return path


def test_what_was_used_longest_ago_goes_until_the_rest_fits(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFTUNE_CACHE_GB", "3e-6")
    for name, hours in {"a.x": 9, "b.x": 8, "c.x": 7, "d.x": 6, "e.x": 1, "f.y": 99}.items():
        (tmp_path / name).write_bytes(b"0" * 1000)
        age(tmp_path / name, hours)
    use_and_evict(tmp_path / "a.x", "*.x")
    assert {path.name for path in tmp_path.iterdir()} == {"a.x", "d.x", "e.x", "f.y"}


def test_the_token_cache_keeps_to_the_limit_and_an_open_corpus_still_reads(own_cache, monkeypatch):
    monkeypatch.setenv("PREFTUNE_CACHE_GB", "0")
    first = prepared([pair("One")])
    (old,) = [age(path, 1) for path in (own_cache / "data-v1").iterdir() if path.is_dir()]
    expected = first.canonical(0)
    prepared([pair("Two")])
    prepared([pair("Three")])
    assert not old.exists()
    assert sum(path.is_dir() for path in old.parent.iterdir()) == 2  # the second may still be in use
    assert first.canonical(0) == expected


def test_the_reference_cache_keeps_to_the_limit_and_spares_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFTUNE_CACHE_GB", "0")
    ScoreCache(tmp_path, "a" * 32)
    (tmp_path / "v2-results.sqlite").write_bytes(b"the user's own")
    for path in tmp_path.iterdir():
        age(path, 1)
    ScoreCache(tmp_path, "b" * 32)
    assert sorted(path.stem.partition("-")[2] for path in tmp_path.iterdir()) == ["b" * 32, "results"]


@pytest.mark.parametrize("limit", ["20GB", "-1", "nan"])
def test_a_limit_that_is_no_number_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setenv("PREFTUNE_CACHE_GB", limit)
    with pytest.raises(InputError, match="PREFTUNE_CACHE_GB"):
        use_and_evict(tmp_path / "a", "*")
