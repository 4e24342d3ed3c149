"""Runs with a known outcome, for the tests of evaluation and of the commands that use it."""

import shutil

import pytest
import tiny
from evaluation import cases

import preftune


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Runs that several tests read. They keep their caches here too."""
    return tmp_path_factory.mktemp("judged")


@pytest.fixture(scope="session")
def speaker(tiny_model, folder):
    """A tiny model that has learnt to open with `good` or `bad`, say a few words and stop."""
    rows = [{"prompt": row["prompt"], "completion": row[side]} for row in tiny.pairs(640, 9) for side in cases.SIDES]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFTUNE_CACHE", str(folder / "cache"))
        settings = {"objective": "sft", "optim": {"lr": 1e-2}, "eval": {"holdout": 0}}
        return str(preftune.train(model=tiny_model, data=rows, out=folder / "speaker", **settings).model_path)


@pytest.fixture(scope="session")
def healthy(speaker, folder):
    """A run that worked. A test that changes it takes `copy`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFTUNE_CACHE", str(folder / "cache"))
        return cases.tune(speaker, tiny.write_rows(folder / "pairs.jsonl", tiny.pairs(240)), folder / "healthy")


@pytest.fixture
def copy(healthy, tmp_path):
    run = cases.copied(healthy, tmp_path / "copy")
    shutil.rmtree(run.path / "evaluations", ignore_errors=True)  # which earlier tests of the shared run have left
    return run


@pytest.fixture
def tune(speaker, tmp_path):
    return lambda rows, name="run", **settings: cases.tune(speaker, rows, tmp_path / name, **settings)
