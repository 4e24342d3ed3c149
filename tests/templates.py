"""Tokenizers for the chat templates of real models, which TRL ships."""

import re
from importlib.util import find_spec
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
CHATML = ["<|im_end|>"]
# By the start of a template's name. The first is the tokenizer's own end token.
_STOPS = {
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "mistral": ["</s>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "muse": ["<|eot|>"],
    "laguna": ["</assistant>"],
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "phi": ["<|end|>"],
}


def stops_of(name):
    return next((stops for start, stops in _STOPS.items() if name.startswith(start)), CHATML)


def tokenizer_for(name):
    """A token for each byte, one for `ab`, and the template's markers."""
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({letter: place for place, letter in enumerate(letters)}, [("a", "b")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    stops = stops_of(name)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=stops[0])
    markers = re.findall(r"<[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]", template)
    tokenizer.add_special_tokens({"additional_special_tokens": sorted({*markers, *stops})})
    tokenizer.add_tokens(sorted(set(re.findall(r"</?(?:think|tool_call|tool_response)>", template))))
    tokenizer.chat_template = template
    return tokenizer
