import os

import pytest


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    """These tests build hundreds of caches, and none has to survive a loss of power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
