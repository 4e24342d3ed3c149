"""Plays an episode with a model whose turns are given."""

from types import SimpleNamespace

import numpy as np
from online import sequences
from templates import stops_of, tokenizer_for

from preftune.core.types import Example
from preftune.data import DataConfig
from preftune.data.prompts import Prompt
from preftune.data.tokenization.chat_template import ChatTemplate
from preftune.sampling.config import EnvConfig
from preftune.sampling.episodes.environment import Environment
from preftune.sampling.episodes.episode import Episode
from preftune.sampling.episodes.turn_format import TurnFormat
from preftune.sampling.sample import written_answers
from preftune.setup.sampling import stop_tokens

CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
PROMPT = Prompt(Example(np.zeros(1, np.int32), (), source="row 1"), 1, {"prompt": "Go."}, {"prompt": "Go."})


def add(first: int, label: str) -> str:
    """Add one.

    Args:
        first: A number.
        label: Its name.
    """
    return f"{label} is {first + 1}"


def environment_for(name="qwen3", tools=(add,), factory=None, tokenizer=None, **settings):
    tokenizer = tokenizer or tokenizer_for(name)
    passed = {f"t:{n}": tool for n, tool in enumerate(tools)}
    config = EnvConfig(tools=list(passed) or None, factory=factory and "e:e", **settings)
    model = SimpleNamespace(stop_tokens=tokenizer.convert_tokens_to_ids(stops_of(name)), processor=None)
    stops = dict.fromkeys([*model.stop_tokens, *stop_tokens(DataConfig(), model, tokenizer)])
    form = TurnFormat(tokenizer, ChatTemplate(tokenizer, None), list(stops))
    return Environment(config, passed | {"e:e": factory}, form)


def played(turns, name="qwen3", max_tokens=5000, environment=None, stop=(), **settings):
    """`turns` are texts or ids. One that ends in no stop token and no text of `stop` is given the first stop token."""
    environment = environment or environment_for(name, **settings)
    tokenizer, stops = environment.form.tokenizer, environment.form.stops
    episode, seen = Episode(environment, PROMPT, max_tokens, None, stop), []
    for turn in turns:
        if episode.settle() and episode.sample is None:
            ids = tokenizer.encode(turn, add_special_tokens=False) if isinstance(turn, str) else turn
            is_ended = ids[-1] in stops or tokenizer.decode(ids).endswith(tuple(stop))
            seen.append((episode.context, (ids if is_ended else ids + stops[:1])[: episode.token_budget]))
            episode.say(seen[-1][1])
    episode.settle()
    opening, (answer,) = written_answers([episode.sample])
    assert sequences({"prompt_ids": opening}, answer) == seen
    return episode.sample, [tokenizer.decode(context) for context, _ in seen], tokenizer
