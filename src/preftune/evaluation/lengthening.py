"""More tokens for answers that were cut off, so that a limit of ours does not decide a comparison."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from preftune.core.console import log
from preftune.data.prompts import Prompt
from preftune.evaluation.samples import LONGEST_ANSWER, Samples, is_cut_off
from preftune.evaluation.settings import Sampling
from preftune.evaluation.subject import GROWTH, Subject
from preftune.sampling.sample import Sample

_LOWEST_DEFAULT = 256  # of the limits on an answer that a judge reads


def with_whole_answers(
    samples: Samples, start: Subject, tuned: Subject, prompts: Sequence[Prompt], sampling: Sampling
) -> Samples:
    """Give both models' cut-off answers more tokens, for a judge to read.

    A limit below our defaults is the user's choice, so it stands for a prompt where it cuts off both answers alike.
    """
    if sampling.is_fixed:
        return samples
    pairs = enumerate(zip(samples.before, samples.after, strict=True))
    indices = [at for at, (was, now) in pairs if was.ended or now.ended or sampling.max_tokens >= _LOWEST_DEFAULT]
    after = lengthened(samples.after, indices, tuned, prompts, sampling)
    before = lengthened(samples.before, indices, start, prompts, sampling)
    return replace(samples, before=before, after=after, scored=samples.before)


def lengthened(
    answers: Sequence[Sample], indices: Sequence[int], model: Subject, prompts: Sequence[Prompt], sampling: Sampling
) -> list[Sample]:
    """Sample the cut-off answers at these indices again, until each ends, loops or has `LONGEST_ANSWER` tokens."""
    answers = list(answers)
    while sampling.max_tokens < LONGEST_ANSWER:
        if not (indices := [at for at in indices if is_cut_off(answers[at], sampling.max_tokens)]):
            break
        sampling = replace(sampling, max_tokens=min(GROWTH * sampling.max_tokens, LONGEST_ANSWER))
        log.info(f"Giving up to {sampling.max_tokens:,} tokens to the answers that were cut off ({len(indices):,}).")
        for at, answer in zip(indices, model.sample([prompts[at] for at in indices], sampling), strict=True):
            answers[at] = answer
    return answers
