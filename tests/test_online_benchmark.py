"""benchmarks/online.py counts a ratio only at equal losses, and against TRL's fastest run."""

import json
import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return SimpleNamespace(**runpy.run_path(str(BENCHMARKS / "online.py")))


@pytest.mark.parametrize(
    ("curve", "gap"), [([0.01, 2], 0), ([0.0101, 2], 0.01), ([0.01, math.nan], math.inf)], ids=["equal", "off", "nan"]
)
def test_the_fastest_micro_batch_is_the_peer_and_a_small_loss_is_compared_too(
    script, tmp_path, monkeypatch, curve, gap
):
    (tmp_path / "polite-pairs.json").write_text(json.dumps([{"instruction": "Hi", "input": ""}]))
    runs = iter([script.Measured(9, 2, 1, curve), *(script.Measured(9, step, 1, [0.01, 2]) for step in (8, 6, 7))])
    monkeypatch.setitem(script.compare.__globals__, "measure", lambda *_: next(runs))
    result = script.compare("distill-short", tmp_path, script.Job("m", "t", 1, 4, 4, 1, [1, 2, 4], "cpu"))
    assert (result.micro_batch, result.lead, result.gap) == (2, 3, pytest.approx(gap))


@pytest.mark.parametrize(
    ("lead", "memory", "gap", "ending"),
    [
        (3, 1, 0, "0.75 (0.50 to 1.00), target met |"),
        (2.8, 1, 0, "0.70 (0.50 to 1.00), target missed |"),
        (3, 1.1, 0, "0.75 (0.50 to 1.00), target missed |"),
        (3, 1, 0.01, "0.75 (0.50 to 1.00) |"),
    ],
)
def test_the_target_needs_the_lead_the_memory_and_equal_losses(script, lead, memory, gap, ending):
    def result(lead, memory=1, gap=0):
        return script.Result(script.Measured(9, 1, memory, []), script.Measured(9, lead, 1, []), 1, gap)

    results = {"online-short": [result(4)] * 3, "distill-short": [result(one, memory, gap) for one in (2, lead, 4)]}
    assert script.table_row("distill-short", results, on_cpu=True).endswith(ending)
