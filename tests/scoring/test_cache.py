import os
import sqlite3
from contextlib import closing

import pytest


def change_a_score(file):
    """SQLite itself finds nothing wrong with this."""
    with closing(sqlite3.connect(file)) as database:
        (value,) = database.execute("SELECT value FROM scores").fetchone()
    file.write_bytes(file.read_bytes().replace(value, value[:-1] + bytes([value[-1] ^ 1])))


DAMAGE = {
    "other content": lambda file: file.write_text("no database " * 100),
    "cut short": lambda file: os.truncate(file, 6000),
    "a page of zeros": lambda file: file.write_bytes(file.read_bytes()[:-4096] + bytes(4096)),
    "a renamed column": lambda file: file.write_bytes(file.read_bytes().replace(b"value BLOB", b"valve BLOB")),
    "one changed score": change_a_score,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_reference_cache_is_rebuilt(train, own_cache, caplog, expect_fallback, damage):
    expect_fallback("rebuilt cache")
    settings = {"train": {"pack_tokens": 1}, "checkpoint": {"keep_last": 0}}
    expected = train("first", **settings)
    (file,) = (own_cache / "reference").glob("*.sqlite")
    DAMAGE[damage](file)
    losses = [line["loss"] for line in train("second", **settings).metrics]
    assert losses == pytest.approx([line["loss"] for line in expected.metrics], abs=1e-5)
    assert caplog.text.count("is damaged") == 1
    caplog.clear()
    train("third", **settings)
    assert "0 batches computed" in caplog.text
    assert "is damaged" not in caplog.text
