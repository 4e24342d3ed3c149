"""Runs an objective as the loop does, on log-probabilities that a test makes up. No model is involved."""

from dataclasses import dataclass, field

import numpy as np
import torch

from preftune.core.types import Answer, DataProfile, Example, Scores, Totals
from preftune.objectives import build_objective


@dataclass
class Reply:
    """One answer: its tokens' log-probabilities under the policy and the reference."""

    policy: list
    reference: list | None = None
    rank: int | None = None
    label: bool | None = None
    reward: float | None = None
    log_sum_sq: list | None = None
    token: int | None = None  # in a final-token row, whose logits give the log-probabilities
    correct: list | None = None


@dataclass
class Row:
    replies: list
    weight: float = 1.0
    prompt: int | None = None  # rows with the same number have the same prompt
    logits: list | None = None
    ref_logits: list | None = None


def pair(chosen, rejected, ref_chosen=None, ref_rejected=None, **row):
    """A pair from lists of log-probabilities, or from numbers for one-token answers."""

    def reply(policy, reference, rank):
        listed = [value if value is None or isinstance(value, list) else [value] for value in (policy, reference)]
        return Reply(*listed, rank=rank)

    return Row([reply(chosen, ref_chosen, 0), reply(rejected, ref_rejected, 1)], **row)


def labelled(policy, reference, label, **row):
    return Row([Reply([policy], [reference], label=label)], **row)


def final_token(logits, ref_logits, chosen, rejected, **row):
    replies = [Reply([], rank=0, token=token) for token in chosen] + [Reply([], rank=1, token=rejected)]
    return Row(replies, logits=logits, ref_logits=ref_logits, **row)


def profile(**counts):
    kinds = ("pair", "ranked", "labelled", "single", "final_token")
    first = {trait: f"{trait}.jsonl, line 7" for trait in counts}
    return DataProfile(sum(counts.get(kind, 0) for kind in kinds), counts, first)


def made_up_mismatch(prompt, answer):
    """The policy's and the reference's log-probability of one row's answer after another's prompt."""
    return -3.0 + 0.7 * np.sin(prompt + 2 * answer), -3.6 + 0.2 * answer / (1 + prompt)


@dataclass
class Result:
    loss: float
    grad: np.ndarray  # by token, answer after answer; or by logit, row after row
    metrics: dict
    totals: Totals = field(repr=False)


class Batch:
    """Rows as examples, and as tensors that take gradients. An answer's tokens all hold its number."""

    def __init__(self, rows, dtype=torch.float64, mismatch=made_up_mismatch, device="cpu"):
        self.rows, self.mismatch = rows, mismatch
        self.tensor = lambda values, dtype=dtype: torch.tensor(values, dtype=dtype, device=device)
        self.examples, self.leaves = [], []
        number = 0
        for place, row in enumerate(rows):
            answers = []
            for reply in row.replies:
                tokens = [reply.token] if row.logits else [number] * len(reply.policy)
                answers.append(Answer(np.array(tokens, np.int32), reply.rank, reply.label, reply.reward))
                number += 1
            prompt = np.array([place if row.prompt is None else row.prompt], np.int32)
            self.examples.append(Example(prompt, tuple(answers), row.weight, bool(row.logits)))
            inputs = [row.logits] if row.logits else [reply.policy for reply in row.replies]
            self.leaves.append([self.tensor(values).requires_grad_() for values in inputs])

    def sequences(self, place):
        """A row's per-token log-probabilities for each answer, under the policy and the reference."""
        row = self.rows[place]
        if not row.logits:
            return self.leaves[place], [self.tensor(reply.reference or reply.policy) for reply in row.replies]
        both = self.leaves[place][0], self.tensor(row.ref_logits)
        return [[logits.log_softmax(0)[reply.token][None] for reply in row.replies] for logits in both]

    def scores(self, places, needs):
        """Only what the objective said that it needs."""
        policy, reference = ([x for place in places for x in self.sequences(place)[side]] for side in (0, 1))
        rows = [self.rows[place] for place in places]
        replies = [reply for row in rows for reply in row.replies]
        correct = [reply.correct or [False] * len(x) for reply, x in zip(replies, policy, strict=True)]
        return Scores(
            examples=[self.examples[place] for place in places],
            positions=places,
            logps=torch.stack([x.sum() for x in policy]),
            lengths=self.tensor([len(x) for x in policy], torch.int64),
            token_logps=torch.cat(policy),
            token_correct=self.tensor([flag for flags in correct for flag in flags], torch.bool),
            ref_logps=torch.stack([x.sum() for x in reference]) if needs.reference else None,
            ref_token_logps=torch.cat(reference) if needs.reference_tokens else None,
            log_sum_sq=self.tensor([x for r in replies for x in r.log_sum_sq]) if needs.log_sum_sq else None,
            divergences=(torch.cat(policy) - torch.cat(reference)) ** 2 if needs.divergence else None,  # made up
            logits=torch.stack([self.leaves[place][0] for place in places]) if needs.logits else None,
            ref_logits=self.tensor([row.ref_logits for row in rows]) if needs.logits else None,
        )

    @torch.no_grad()
    def probed(self, probes, needs):
        policy, reference, squares = [], [], []
        for probe in probes:
            if probe in self.examples:
                place = self.examples.index(probe)
                own, theirs = self.sequences(place)
                policy += own
                reference += theirs
                squares += [x for reply in self.rows[place].replies for x in reply.log_sum_sq or []]
            else:
                (answer,) = probe.answers
                sums = self.mismatch(int(probe.prompt[0]), int(answer.tokens[0]))
                for values, total in zip((policy, reference), sums, strict=True):
                    values.append(self.tensor([total] + [0.0] * (answer.length - 1)))
                squares += [0.0] * answer.length
        return Scores(
            examples=probes,
            positions=range(len(probes)),
            logps=torch.stack([x.sum() for x in policy]),
            lengths=torch.tensor([len(x) for x in policy]),
            token_logps=torch.cat(policy),
            token_correct=torch.zeros(sum(map(len, policy)), dtype=torch.bool),
            ref_logps=torch.stack([x.sum() for x in reference]),
            ref_token_logps=torch.cat(reference) if needs.reference_tokens else None,
            log_sum_sq=self.tensor(squares) if needs.log_sum_sq else None,
        )

    def grad(self):
        leaves = [leaf for row in self.leaves for leaf in row]
        return np.concatenate([np.zeros(len(x)) if x.grad is None else x.grad.numpy() for x in leaves])


def splits(size):
    """Ways to cut a batch into packs: whole, singly and backwards, and interleaved."""
    places = list(range(size))
    return [
        [places],
        [[place] for place in places[::-1]],
        [p for p in (places[1::2], places[::2][::-1]) if p],
    ]


def run(spec, rows, packs=None, max_tokens=None, train=True, **options):
    objective, batch = build_objective(spec), Batch(rows, **options)
    probes = objective.probes(batch.examples, max_tokens)
    probed = batch.probed(probes, objective.needs) if probes else None
    loss, totals = 0.0, Totals()
    for places in packs or [list(range(len(rows)))]:
        # Each pack stands for a rank of its own, which begins the batch for itself.
        pack_loss, own = objective.begin(batch.examples, probed), Totals()
        with torch.set_grad_enabled(train):
            share = pack_loss(batch.scores(places, objective.needs), own)
        assert share.dtype == batch.leaves[0][0].dtype
        if train:
            share.backward()
        loss += share.item()
        totals.merge(own.floats())
    return Result(loss, batch.grad(), objective.report(totals), totals)
