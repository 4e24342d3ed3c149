"""One batch's loss and gradients, by an engine and by the plain computation."""

import numpy as np
import pytest
import tiny
import torch
from data_helpers import id_pair

from preftune.core.types import Needs
from preftune.models.config import LoraConfig, ModelConfig
from preftune.models.precision import Precision
from preftune.models.source import find_model
from preftune.scoring.engine import EngineSpec, whole_engine
from preftune.scoring.output import make_scores

SYSTEM = [5, 0, 7, 9, 11, 3]
BATCH = [
    tiny.example([*SYSTEM, 1, 2, 3], [4, 5, 6, 7, 8, 9, 10, 0, 12, 13, 14], [4, 5, 20, 21, 22, 23, 24]),
    tiny.example([*SYSTEM, 1, 2, 3], [30, 31], [4, 5, 6]),
    tiny.example([*SYSTEM, 40], [41], [0]),
    tiny.example([50], [1, 2, 3, 4, 5, 6, 7, 8], [9, 8, 7], [9, 8, 7]),
]


def nested_batch(system=30):
    """A long system prompt over two questions. The first goes on for three turns, each after the last chosen answer."""
    system, rng = [60 - index % 30 for index in range(system)], np.random.default_rng(0)
    batch, prompt = [], [*system, 1, 2, 3, 4, 5]
    for _ in range(3):
        chosen, rejected, other, reply = rng.integers(0, 60, (4, 6)).tolist()
        batch += [tiny.example(prompt, chosen, rejected), tiny.example(prompt, chosen, [*chosen[:2], *other])]
        prompt = [*prompt, *chosen, *reply[:2]]
    return [*batch, tiny.example([*system, 9, 8], [7, 6, 5], [4]), tiny.example(system[:12], [3, 3], [2, 2, 2]), *BATCH]


def engine_for(model, pack_tokens="auto", dtype=torch.float32, lora=None, device="cpu", **settings):
    source = find_model(ModelConfig(**settings), model)
    return whole_engine(EngineSpec(source, lora or LoraConfig(), torch.device(device), Precision(dtype), pack_tokens))


def example_loss(logps):
    """Not linear, and another weight for each answer, so that no error can cancel."""
    return torch.nn.functional.softplus(
        0.1 * (logps * torch.linspace(-1.0, 0.7, 3, device=logps.device)[: len(logps)]).sum()
    )


def gradients(model):
    found = {name: p.grad.to("cpu", copy=True) for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def plain(model, batch):
    loss = 0
    for example in batch:
        logps = [tiny.plain_token_logps(model, example.prompt, answer.tokens) for answer in example.answers]
        kept = [x if a.scored is None else x[a.scored] for x, a in zip(logps, example.answers, strict=True)]
        loss = loss + example_loss(torch.stack([x.sum() for x in kept]))
    loss.backward()
    return loss.item(), gradients(model)


def fast(engine, batch):
    def pack_loss(pack, readout, totals):
        logps = make_scores(pack.examples, pack.positions, readout, None).logps
        loss = sum(map(example_loss, logps.split([len(example.answers) for example in pack.examples])))
        totals.add("loss", loss, 0)
        return loss

    return engine.backward(batch, Needs(), pack_loss).entries["loss"][0], gradients(engine.scorer.model)


def assert_same(found, expected, tolerance=1e-4):
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    tiny.assert_close_tensors(found[1], expected[1], tolerance)


def logp(model, prompt, answer):
    with torch.no_grad():
        return float(tiny.plain_token_logps(model, prompt, answer).sum())


def with_log_ratios(model, prompt, chosen, rejected):
    """A pair of one-token answers whose stored reference scores give these log-ratios."""
    scores = {"ref_chosen_logps": logp(model, prompt, [1]) - chosen}
    return id_pair(prompt, [1], [2], ref_rejected_logps=logp(model, prompt, [2]) - rejected, **scores)
