"""Check the continuous decoder against the scorer, once for each model, before it samples anything."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from preftune.core.console import log
from preftune.core.errors import first_line
from preftune.core.types import Answer, Example
from preftune.models.precision import autocast
from preftune.sampling.decoding import DecoderRow
from preftune.sampling.decoding.continuous import ContinuousDecoder
from preftune.scoring.engine import Engine
from preftune.scoring.memory import is_out_of_memory
from preftune.scoring.pack import Pack
from preftune.scoring.selfcheck import disagreement, probe_examples

_PROMPT_TOKENS = 8
_passed: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def decodes_as_it_scores(engine: Engine) -> bool:
    """Return whether decoding gives the scorer's log-probabilities. The first call for a model warns if not."""
    if engine.scorer not in _passed:
        try:
            fault = _fault(engine)
        except Exception as error:  # a model that was not written for this cache can fail in any way
            if is_out_of_memory(error):
                raise
            fault = first_line(error)
        if fault:
            log.warning(
                f"The fast decoder cannot be used here: {fault}. Sampling with the model's own, which is slower."
            )
        _passed[engine.scorer] = not fault
    return _passed[engine.scorer]


def _fault(engine: Engine) -> str | None:
    """Decode given tokens, the first few together and the last alone, and compare with one pass over all of them."""
    scorer = engine.scorer
    first, second = probe_examples(scorer.head.vocab_size)
    ids = np.concatenate([first.prompt, *(answer.tokens for answer in first.answers[::2]), second.answers[0].tokens])
    prompt, answer = ids[:_PROMPT_TOKENS], ids[_PROMPT_TOKENS:]
    decoder, row = ContinuousDecoder(engine, graphs=False), DecoderRow(Example(prompt, ()))
    lengths = [len(answer) - 2, len(answer) - 1]
    with engine.uncompiled(), autocast(engine.device, scorer.dtype):
        logits = [decoder.admit([[row]])]
        for length in lengths:
            row.tokens = answer[:length].tolist()
            logits.append(decoder.step())
        pack = Pack([Example(prompt, (Answer(answer),))], [0], share=True, device=engine.device)
        expected = scorer.head.logits(scorer.states(pack)[[len(prompt) - 1 + length for length in (0, *lengths)]])
    found, expected = (one.float().log_softmax(-1) for one in (torch.cat(logits), expected))
    likely = expected.topk(min(8, expected.shape[-1])).indices  # the tokens that would be drawn
    return disagreement(found.gather(-1, likely), expected.gather(-1, likely), scorer.tolerance)
