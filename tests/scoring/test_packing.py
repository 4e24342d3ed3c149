import numpy as np
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from preftune.core.types import Needs
from preftune.scoring import head
from preftune.scoring.pack import Pack
from preftune.scoring.packing import Budget, group_into_packs
from preftune.scoring.scorer import Scorer

CPU = torch.device("cpu")
sequences = st.lists(st.integers(0, 2), min_size=1, max_size=8)


def fed(batch):
    return Pack(batch, range(len(batch)), share=True, device=CPU).tokens.numel()


def test_a_prompt_is_fed_once_and_more_answers_cost_only_their_tokens():
    prompt, answers = range(100), [range(100, 110), range(200, 220), range(300, 310), range(400, 420)]
    assert fed([tiny.example(prompt, *answers[:2])]) == 128
    assert fed([tiny.example(prompt, *answers[:2]), tiny.example(prompt, *answers[2:])]) == 156


@given(st.lists(st.tuples(sequences, sequences, sequences), min_size=1, max_size=8), st.integers(1, 30), st.booleans())
def test_packs_hold_every_example_once_within_the_budget(rows, tokens, share):
    batch = [tiny.example(*row) for row in rows]
    groups = group_into_packs(batch, Budget(tokens, tokens), share=share)
    assert sorted(position for group in groups for position in group.positions) == list(range(len(batch)))
    for group in groups:
        assert Pack(batch, group.positions, share=share, device=CPU).tokens.numel() == group.tokens
        alone = max(group_into_packs([batch[p]], Budget(1, 1), share=share)[0].tokens for p in group.positions)
        assert group.tokens <= max(tokens, alone) or len({tuple(rows[p][0]) for p in group.positions}) == 1


def test_a_pack_grows_to_keep_a_prompts_examples_together():
    batch = [tiny.example(range(30), [first, 1, 1], [first + 1, 1, 1]) for first in (40, 42, 44)]
    assert [group.tokens for group in group_into_packs(batch, Budget(20, 60), share=True)] == [42]
    assert [group.tokens for group in group_into_packs(batch, Budget(20, 20), share=True)] == [34, 34, 34]


def test_a_filler_and_a_tail_score_nothing():
    scorer, batch = Scorer(tiny.model()), [tiny.example([1, 2], [3, 4], [5])]
    plain, tailed = (scorer(Pack(batch, [0], share=True, device=CPU, min_length=n), Needs()) for n in (1, 16))
    torch.testing.assert_close(tailed.token_logps, plain.token_logps)
    scorer(Pack([], [], share=True, device=CPU), Needs()).token_logps.sum().backward()
    assert all(not weight.grad.any() for weight in scorer.parameters())


class WidestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] == 1000:
            self.rows = max(self.rows, result.numel() // 1000)
        return result


def test_logits_alive_at_once_do_not_grow_with_the_answers(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 40 * 1000)
    scorer, sizes = Scorer(tiny.model(vocab_size=1000)), []
    for length in (100, 200):
        answers = np.random.default_rng(0).integers(0, 1000, (2, length))
        pack, kept = Pack([tiny.example([1], *answers)], [0], share=True, device=CPU), []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)  # noqa: B023
        with WidestLogits() as widest, hooks:
            scorer(pack, Needs()).token_logps.sum().backward()
        sizes.append((widest.rows, sum(len(x) for x in kept if x.shape[-1:] == (1000,))))
    assert sizes == [(40, 120), (40, 120)]
