"""Tiny random models, a tokenizer and data for them, and the plain computation that every path must equal."""

import json
import random

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from preftune.core.types import Answer, Example

WORDS = [f"w{index}" for index in range(56)]
# Token 0 is a real word, and there is no pad token.
VOCABULARY = [*WORDS, "good", "bad", "<unk>", "<s>", "</s>", "<user>", "<assistant>", "<system>"]
TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}> {{ m.content }} </s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

COMMON = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": VOCABULARY.index("<s>"),
    "eos_token_id": VOCABULARY.index("</s>"),
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": GROUPED,
    "qwen2": {**GROUPED, **WINDOWED, "use_sliding_window": True},
    "qwen3": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 4},
    "gemma2": {**GROUPED, **WINDOWED, "attn_logit_softcapping": 0.05, "final_logit_softcapping": 1.0},
    "gemma3_text": {**GROUPED, **WINDOWED},
    "gpt2": {},
    "gpt_neox": {},
    "phi3": {"num_key_value_heads": 2, "sliding_window": 4},
    "phi": {},
    "mixtral": {**GROUPED, "num_local_experts": 4},
    "qwen3_moe": {**GROUPED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": {**GROUPED, **WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "cohere": {"num_key_value_heads": 2, "logit_scale": 0.5},
    "granite": {"num_key_value_heads": 2, "logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "bloom": {},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        **GROUPED,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


def tokenizer():
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.decoder = decoders.WordPiece()
    core.add_special_tokens(VOCABULARY[-6:])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=TEMPLATE
    )


def model(architecture="llama", seed=0, **settings):
    config = transformers.AutoConfig.for_model(architecture, **COMMON | ARCHITECTURES[architecture] | settings)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def saved_model(folder, architecture="llama", seed=0, dtype=torch.float32, **settings):
    """Write a model with its tokenizer, and return the path as a string."""
    transformers.utils.logging.disable_progress_bar()
    model(architecture, seed, **settings).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def pairs(count, seed=0):
    """Rows of uneven lengths with a planted preference: the chosen answer opens with `good`."""
    rng = random.Random(seed)

    def text(low, high):
        return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))

    return [
        {"prompt": text(3, 12), "chosen": f"good {text(1, 8)}", "rejected": f"bad {text(1, 8)}"} for _ in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_metrics(run_folder, split="train"):
    lines = [json.loads(line) for line in (run_folder / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if line["split"] == split]


def example(prompt, *answers):
    ranked = (Answer(np.array(tokens, np.int32), rank=rank) for rank, tokens in enumerate(answers))
    return Example(np.array(prompt, np.int32), tuple(ranked))


def plain_token_logps(model, prompt, answer):
    """The model's own forward on one unpadded sequence, with full logits."""
    ids = torch.tensor([[*map(int, prompt), *map(int, answer)]])
    logps = model(ids).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    return logps.gather(1, ids[0, len(prompt) :, None])[:, 0]


def assert_close_tensors(found, expected, tolerance=1e-4):
    """Each named tensor, relative to its largest entry. One that is all rounding is held to the others' scale."""
    assert found.keys() == expected.keys()
    floor = 1e-2 * max(float(tensor.abs().max()) for tensor in expected.values())
    assert floor > 0
    for name, tensor in expected.items():
        error = float((found[name] - tensor).abs().max()) / max(float(tensor.abs().max()), floor)
        assert error <= tolerance, f"{name} is off by {error:.2g}"


def labelled(prompt, completion, label):
    return {"prompt": prompt, "completion": completion, "label": label}
