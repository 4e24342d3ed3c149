import math
from types import SimpleNamespace

import pytest
import tiny
from runs import column
from transformers import AutoConfig

from preftune.models.loading import mention_limits


@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["full", "lora"])
def test_a_balancing_loss_that_the_model_asks_for_is_left_out_aloud(train, tmp_path, caplog, lora):
    model = tiny.saved_model(tmp_path / "experts", "mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    run = train(model=model, lora=lora, train={"max_steps": 1})
    assert "balancing loss is not applied" in caplog.text
    assert column(run, "loss") == pytest.approx([math.log(2)], abs=1e-6)
    assert column(run, "grad_norm")[0] > 0


@pytest.mark.parametrize(("architecture", "said"), [("jetmoe", True), ("deepseek_v3", True), ("llama", False)])
def test_experts_are_noticed_under_each_familys_name(architecture, said, caplog):
    caplog.set_level("INFO", "preftune")
    mention_limits(SimpleNamespace(config=AutoConfig.for_model(architecture)))
    assert ("balancing loss is not applied" in caplog.text) == said
