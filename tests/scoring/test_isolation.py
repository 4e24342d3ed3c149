import pytest
import tiny
import torch
from scored import engine_for

from preftune.core.types import Needs


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "lfm2", "qwen3_5_text", "bamba"])
def test_editing_one_answer_changes_no_other_score(architecture):
    engine = engine_for(tiny.model(architecture))

    def scores(edited):
        batch = [
            tiny.example(range(8), [20, 21, 22], edited, [40, 41, 42, 43]),
            tiny.example([0, 1, 9], [30, 31], [32]),
        ]
        return torch.cat([readout.token_logps for readout in engine.score(batch, Needs())]).split([3, 5, 7])

    before, after = scores([30, 31, 32, 33, 34]), scores([20, 50, 51, 52, 53])
    assert (before[1] - after[1]).abs().max() > 0.01
    torch.testing.assert_close(after[::2], before[::2])
