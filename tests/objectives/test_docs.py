"""The manual names every objective and parameter, and its code runs."""

import re
from pathlib import Path

import numpy as np
import pytest
from objectives.harness import run
from objectives.test_formulas import everything, random_rows, rows_for

from preftune.objectives.term import BUILTINS

DOCS = Path(__file__).resolve().parents[2] / "docs"


@pytest.mark.parametrize("name", BUILTINS)
def test_every_objective_parameter_and_metric_is_documented(name):
    manual, metrics = ((DOCS / page).read_text() for page in ("objectives.md", "metrics.md"))
    assert [word for word in [name, *BUILTINS[name].model_fields] if f"`{word}`" not in manual] == []
    if BUILTINS[name].accepts:
        assert [word for word in run(everything(name), rows_for(name)).metrics if f"`{word}`" not in metrics] == []


@pytest.mark.parametrize("name", ["squared_hinge", "AverageHinge", "Logistic"])
def test_the_manuals_own_objectives_run(name):
    defined = {"__name__": "manual"}
    for code in re.findall(r"```python\n(.*?)```", (DOCS / "objectives.md").read_text(), re.DOTALL):
        exec(code, defined)
    result = run(defined[name], random_rows("pair"))
    assert result.loss > 0
    assert np.abs(result.grad).max() > 0
