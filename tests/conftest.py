import gc
import os
from pathlib import Path

import pytest
from fallbacks import Fallbacks
from hypothesis import HealthCheck, settings

# Tiny models gain nothing from threads, and test workers share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Imports make millions of lasting objects, which the collector would walk again and again.
gc.set_threshold(100_000)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest_plugins = ["evaluation.fixtures"]

FALLBACKS = Fallbacks()


@pytest.fixture
def expect_fallback():
    """Call it with a kind from fallbacks.py. The test then fails without that fallback, as others fail with it."""
    return Expected()


class Expected(set):
    __call__ = set.add


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        result = yield
    finally:
        seen = FALLBACKS.take()  # also those of the test's fixtures
    expected = getattr(item, "funcargs", {}).get("expect_fallback", set())
    if seen.keys() != expected:
        pytest.fail(f"preftune fell back with {seen}, but expect_fallback was given {sorted(expected)}", pytrace=False)
    return result


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """preftune asks for full collections. They need not walk what earlier files imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PREFTUNE_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "objectives-golden.json").exists():
        pytest.skip("the folder of public samples and golden values, ../shared, is absent")
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    return tiny.saved_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture
def train(tiny_model, tmp_path):
    """`preftune.train` on a tiny model and ten pairs, into a folder of the given name."""
    import tiny

    import preftune

    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(10))

    def run(name="run", **settings):
        settings["train"] = {"batch_size": 4} | settings.get("train", {})
        settings["optim"] = {"lr": 1e-3} | settings.get("optim", {})
        return preftune.train(**{"model": tiny_model, "data": pairs, "out": tmp_path / name} | settings)

    return run


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command in this process. Returns its exit status, standard output and standard error."""
    from preftune.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["preftune", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def here(tmp_path, monkeypatch, tiny_model):
    """The current folder, with the model `m` and four pairs in `good.jsonl`."""
    import tiny

    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").symlink_to(tiny_model)
    tiny.write_rows(tmp_path / "good.jsonl", tiny.pairs(4))
    return tmp_path
