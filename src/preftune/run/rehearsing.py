"""The answers that a run rehearses, from its starting model or from `train.rehearse_model`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from preftune.core.console import log
from preftune.evaluation.samples import loops
from preftune.evaluation.settings import Sampling
from preftune.evaluation.subject import StartCache, Subject
from preftune.models.source import ModelSource
from preftune.run.inputs import Inputs
from preftune.run.mix import MixInputs
from preftune.sampling.sample import Sample
from preftune.sampling.sampler import Weights
from preftune.setup.comparing import answer_cache
from preftune.setup.sampling import continues, plain_sampler
from preftune.training.rehearsal import OPENING_TOKENS, REFUSAL, RehearsalBatches

_MOST_CACHED_VALUES = 2e9  # of hidden states: 4 GB in 16 bits


def answer_prompts(
    inputs: Inputs, batches: RehearsalBatches, weights: Weights, fingerprint: str, must_stop: Callable[[], object]
) -> None:
    """Give `batches` the answers of the rehearsed model, whose weights are asked for only if the cache lacks some."""
    spec, prompts = inputs.rehearsed or inputs.policy, batches.used
    through = None if inputs.rehearsed else inputs.sampler  # a server holds the model that is trained
    sampler = plain_sampler(inputs.config, spec.source, inputs.tokenizer, must_stop, through=through)
    model = Subject(lambda: sampler, weights, cache=StartCache(fingerprint, spec, answer_cache(inputs.config), None))
    sampling = Sampling(batches.max_tokens, is_fixed=True, continues=continues(prompts.corpus))
    try:
        answers = model.cached("rehearsal").sample(prompts, sampling, title="answering the rehearsal prompts")
    finally:
        model.save_cache()
    kept = _worth_rehearsing(answers, keeps_refusals=inputs.config.train.rehearse is not True)
    batches.answers = {prompt.key: tokens for prompt, tokens in zip(prompts, kept, strict=True)}


def caches_states(source: MixInputs, model: ModelSource) -> bool:
    """Return whether the hidden states on all of rehearsal's answers are few enough to keep on disk."""
    width: int = getattr(model.config.get_text_config(), "hidden_size", 0)
    return len(source.corpus) * source.answer_tokens * width <= _MOST_CACHED_VALUES


def _worth_rehearsing(answers: Sequence[Sample], keeps_refusals: bool) -> list[list[int]]:
    """Return the tokens to rehearse of each of the start's answers. A user's own prompts may call for refusals."""
    kept, looping, refused = list[list[int]](), 0, 0
    for answer in answers:
        if not keeps_refusals and REFUSAL.search(answer.split.final_answer):
            kept.append([])
            refused += 1
        elif loops(answer):
            kept.append(answer.tokens[:OPENING_TOKENS])
            looping += 1
        else:
            kept.append(answer.tokens)
    if refused:
        log.info(f"The start refuses {refused:,} of {len(answers):,} harmless prompts. Those are not rehearsed.")
    if looping:
        log.info(f"Of the start's answers, {looping:,} loop. Only their first {OPENING_TOKENS} tokens are rehearsed.")
    return kept
