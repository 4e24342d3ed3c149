"""A batch and a loss that reach all that an engine computes, with the plain computation of the same."""

import tiny
import torch
from scored import nested_batch

from preftune.scoring.output import make_scores

SYSTEM = [5, 0, 7, 9, 11, 3]
BATCH = [
    tiny.example([*SYSTEM, 1, 2, 3], [4, 5, 6, 7, 8, 9, 10, 0, 12, 13, 14], [4, 5, 20, 21, 22, 23, 24]),
    tiny.example([*SYSTEM, 1, 2, 3], [30, 31], [4, 5, 6]),
    tiny.example([*SYSTEM, 40], [41], [0]),
    tiny.example([50], [1, 2, 3, 63, 5, 6, 7, 8], [9, 8, 7], [9, 8, 7]),
    tiny.example([60, 33, 34, 35], [61, 36, 37, 38, 39, 40], [62, 1, 2]),
]


def passes(nested):
    """Batches without an update between. The last leaves every data rank but one with nothing to do."""
    return [nested_batch() if nested else BATCH[:4], BATCH[4:]]


class Experts(torch.nn.Module):
    """A module for each expert, as in models with code of their own. One that gets no token gets no gradient."""

    def __init__(self, width, count=16):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(count))

    def forward(self, states):
        picks, output = states[..., : len(self.experts)].argmax(-1), torch.zeros_like(states)
        for pick in picks.unique():
            output = output + (picks == pick)[..., None] * self.experts[pick](states)
        return output


def with_expert_modules():
    model = tiny.model()
    for layer in model.model.layers:
        layer.mlp = Experts(model.config.hidden_size)
    return model


def example_loss(logps, logits):
    """Not linear, and another weight for each answer and token, so that no error can cancel."""
    margin = (logps * torch.tensor([-1.0, 0.7, 0.4])[: len(logps)]).sum()
    return torch.nn.functional.softplus(0.1 * margin) + (logits * torch.arange(len(logits)).sin()).mean() ** 2


def pack_loss(pack, readout, totals):
    logps = make_scores(pack.examples, pack.positions, readout, None).logps
    by_example = logps.split([len(example.answers) for example in pack.examples])
    loss = sum(map(example_loss, by_example, readout.logits))
    totals.add("loss", loss, len(pack.examples))
    return loss


def plain(model, batch):
    """The model's own forward on one unpadded sequence at a time."""
    loss, columns = 0, {"token_logps": [], "token_correct": [], "log_sum_sq": [], "logits": []}
    for example in batch:
        sums = []
        for answer in example.answers:
            ids = torch.tensor([[*example.prompt, *answer.tokens]])
            logits = model(ids).logits[0, len(example.prompt) - 1 : -1].float()
            targets = ids[0, len(example.prompt) :]
            logps = logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]
            sums.append(logps.sum())
            columns["token_logps"].append(logps)
            columns["token_correct"].append(logits.argmax(-1) == targets)
            columns["log_sum_sq"].append(logits.softmax(-1).square().sum(-1).log())
        columns["logits"].append(logits[:1])
        loss = loss + example_loss(torch.stack(sums), logits[0])
    loss.backward()
    gradients = {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in model.named_parameters()
        if weight.requires_grad and not tiny.IN_TOWER.search(name)
    }
    return loss.item(), gradients, {name: torch.cat(parts).detach() for name, parts in columns.items()}
