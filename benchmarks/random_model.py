"""A randomly initialised Llama and a tokenizer of numbered words, for benchmarks that download nothing."""

from __future__ import annotations

import random
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

SIZES = {
    "8B": {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1B": {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "small": {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4},
    "tiny": {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1},
}
_MARKS = ["<unk>", "<pad>", "</s>", "<user>", "<assistant>"]
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def llama_config(size: str, **changes: int) -> Any:
    heads = min(max(SIZES[size]["hidden_size"] // 64, 4), 32)
    return transformers.LlamaConfig(
        **SIZES[size] | changes,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=32_768,
        tie_word_embeddings=size != "8B",
        bos_token_id=None,
        pad_token_id=_MARKS.index("<pad>"),
        eos_token_id=_MARKS.index("</s>"),
    )


def llama(config: Any, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def word_tokenizer(config: Any) -> Any:
    vocabulary = [*_MARKS, *(f"w{number}" for number in range(config.vocab_size - len(_MARKS)))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(_MARKS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="<pad>", unk_token="<unk>", chat_template=_TEMPLATE
    )


def words(rng: random.Random, config: Any, count: int) -> list[str]:
    return [f"w{number}" for number in rng.choices(range(config.vocab_size - len(_MARKS)), k=count)]
