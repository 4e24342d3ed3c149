"""Tiny random models, a tokenizer and data for them, and the plain computation that every path must equal."""

import copy
import json
import random
import re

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
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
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
    "qwen3_moe": {**GROUPED, **EXPERTS, "num_experts": 4},
    "gpt_oss": {**GROUPED, **WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "cohere": {"num_key_value_heads": 2, "logit_scale": 0.5},
    "granite": {"num_key_value_heads": 2, "logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "bloom": {},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": GROUPED | DELTA_NET,
}

# With those above, the families that docs/models.md lists.
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 4, "num_key_value_heads": 2}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
MORE_TEXT = {
    "smollm3": {"num_key_value_heads": 2},
    "deepseek_v3": ROUTED | LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 1},
    "glm4_moe": GROUPED | ROUTED,
    "qwen3_next": GROUPED | DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "nemotron_h": GROUPED
    | ROUTED
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 4}
    | {"moe_shared_expert_intermediate_size": 16},
    "granitemoehybrid": MAMBA2
    | {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 4, "shared_intermediate_size": 16},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "jamba": {"num_key_value_heads": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
    "bamba": MAMBA2 | {"attn_layer_indices": [1]},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {"image_size": 16, "patch_size": 4}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16}
M_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
REUSED_KEYS = {"num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2}
# The text config, and the tower's.
MULTIMODAL = {
    "qwen3_5": (GROUPED | DELTA_NET, QWEN_TOWER),
    "qwen3_5_moe": (
        GROUPED | DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
        QWEN_TOWER,
    ),
    "qwen3_vl": (GROUPED | M_ROPE, QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "gemma3": (GROUPED | WINDOWED, TOWER | PATCHES),
    "gemma4": (
        GROUPED
        | WINDOWED
        | REUSED_KEYS
        | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(VOCABULARY)}
        | {"pad_token_id": 1},
        TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 16},
    ),
    "llama4": (
        GROUPED
        | {"num_local_experts": 4, "intermediate_size_mlp": 48, "no_rope_layer_interval": 2}
        | {"attention_chunk_size": 5, "floor_scale": 4, "attn_scale": 0.5},
        TOWER | PATCHES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "mistral3": (GROUPED | {"model_type": "mistral"}, TOWER | PATCHES | {"model_type": "pixtral", "head_dim": 8}),
    "idefics3": (GROUPED | {"model_type": "llama"}, TOWER | PATCHES),
    "smolvlm": (GROUPED | {"model_type": "llama"}, TOWER | PATCHES),
}
IN_TOWER = re.compile("vis(ual|ion)|connector|multi_modal_projector")
FAMILIES = [*ARCHITECTURES, *MORE_TEXT, *MULTIMODAL]


def tokenizer():
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.decoder = decoders.WordPiece()
    core.add_special_tokens(VOCABULARY[-6:])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=TEMPLATE
    )


def auto_class(family):
    return transformers.AutoModelForImageTextToText if family in MULTIMODAL else transformers.AutoModelForCausalLM


def model(architecture="llama", seed=0, **settings):
    if architecture in MULTIMODAL:
        text, tower = copy.deepcopy(MULTIMODAL[architecture])
        settings = {"text_config": COMMON | text | settings, "vision_config": tower}
    else:
        settings = COMMON | (ARCHITECTURES | MORE_TEXT)[architecture] | settings
    config = transformers.AutoConfig.for_model(architecture, **settings)
    torch.manual_seed(seed)
    return auto_class(architecture).from_config(config, attn_implementation="eager").eval()


def with_large_keys():
    """A model with one dimension in which keys are 170 and queries 60, as in Qwen2.5's first layer."""
    found = model("qwen2", head_dim=16, rope_parameters={"rope_type": "default", "rope_theta": 1e9})
    found.set_attn_implementation("sdpa")
    with torch.no_grad():
        for layer in found.model.layers:
            for projection, size in ((layer.self_attn.k_proj, 170), (layer.self_attn.q_proj, 60)):
                projection.weight[15::16], projection.bias[15::16] = 0, size
    return found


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
