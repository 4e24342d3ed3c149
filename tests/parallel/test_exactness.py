"""Each way of splitting a model against the plain computation, on scores, loss and every gradient."""

from dataclasses import dataclass, field

import peft
import pytest
import tiny
import torch
from parallel import probe
from parallel.launch import Launch, selected
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

TIED = {"tie_word_embeddings": True}
ODD_VOCABULARY = {"vocab_size": 67, "intermediate_size": 45, "pad_token_id": 40}
BIASED = {"attention_bias": True, "mlp_bias": True}
DEEP = {"num_hidden_layers": 5}
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SEQUENCE = {"tensor": 2, "sequence": True}
BF16 = {"dtype": "bfloat16"}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ALL_EXPERTS = {"num_experts_per_tok": 4}  # so that rounding cannot change a token's choice
FIRST_RANKS_EXPERTS = {"n_shared_experts": 2}  # build_model keeps the router from the other rank's
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 12, "factor": 4.0}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}
NESTED = {"nested": True}  # prefixes that are longer than a pack, and that each rank carries in its own order
INTERLEAVED = {"pipeline": 2, "virtual_stages": 2}


@dataclass
class Case:
    parallel: dict
    architecture: str = "llama"
    config: dict = field(default_factory=dict)
    adapter: list | None = None
    stacks: list | None = None  # the experts' weights that the adapter is on too
    own_embeddings: bool = False  # of the adapter
    settings: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    processes: int = 2
    path: str = "shared"
    most_held: float = 0.75  # the share of the weights on any one rank


CASES = {
    "replicate-prefixes": Case({"replicate": 2}, "mistral", options=NESTED, most_held=1),
    "shard-prefixes": Case({"shard": 2}, "gemma2", TIED, options=NESTED),
    "shard-prefixes-recompute": Case({"shard": 2}, "gemma4", settings={"recompute": True}, options=NESTED),
    "shard-prefixes-compiled-adapter": Case(
        {"shard": 2}, adapter=LINEARS, settings={"compile": True, "recompute": True}, options=NESTED
    ),
    "shard-prefixes-bf16": Case({"shard": 2}, options=NESTED | BF16),
    "shard-prefixes-experts": Case({"shard": 2}, "qwen3_moe", options=NESTED),
    "sequence-prefixes": Case(SEQUENCE, config={"rope_parameters": LONG_ROPE}, options=NESTED),
    "hybrid-prefixes": Case({"replicate": 2, "shard": 2}, options=NESTED, processes=4),
    "replicate-experts": Case({"replicate": 2}, "mixtral", most_held=1),
    "replicate-plain": Case({"replicate": 2}, "bloom", path="rows", most_held=1),
    "shard-tied-recompute": Case({}, config=TIED | ODD_VOCABULARY, settings={"recompute": True}),
    "shard-offload-gpt2": Case({"offload": True}, "gpt2"),
    "shard-compiled-adapter": Case({}, adapter=LINEARS, settings={"compile": True, "recompute": True}),
    "shard-compiled-bf16": Case({}, config=TIED, settings={"compile": True}, options={"dtype": "bfloat16"}),
    "shard-experts": Case({}, "mixtral"),
    "shard-plain": Case({}, "bloom", path="rows"),
    "shard-leaking": Case({}, "jamba", path="rows"),
    "shard-adapter-with-embeddings": Case({}, config=TIED, adapter=LINEARS, own_embeddings=True),
    "shard-convolutions": Case({}, "lfm2"),
    "shard-delta-nets-towers": Case({}, "qwen3_5", settings={"recompute": True}),
    "shard-mamba2": Case({}, "nemotron_h"),
    "shard-reused-keys": Case({}, "gemma4", settings={"recompute": True}),
    "shard-chunks": Case({}, "llama4"),
    "shard-adapted-experts": Case({}, "qwen3_moe", adapter=["q_proj"], stacks=STACKS),
    "expert": Case({"expert": 2}, "qwen3_moe", settings={"recompute": True}),
    "expert-biases-offload": Case({"expert": 2, "shard": 2, "offload": True}, "gpt_oss"),
    "expert-adapter": Case({"expert": 2}, "qwen3_moe", adapter=["q_proj"], stacks=STACKS),
    "expert-compiled-bf16": Case({"expert": 2}, "mixtral", ALL_EXPERTS, settings={"compile": True}, options=BF16),
    "expert-idle": Case({"expert": 2}, "deepseek_v3", FIRST_RANKS_EXPERTS),
    "expert-shard": Case({"expert": 2, "shard": 2}, "qwen3_5_moe", {"num_experts": 6}, processes=4),
    "expert-replicate": Case({"expert": 2, "replicate": 2}, "nemotron_h", processes=4),
    "shard-full-logits": Case({}, options={"opaque_head": True}, path="forward"),
    "shard-loaded": Case({}, config=TIED, options={"loaded": True}),
    "shard-adapter-bf16": Case({}, adapter=LINEARS, options={"dtype": "bfloat16"}),
    "shard-layer-norm-bf16": Case({}, "gpt_neox", options={"dtype": "bfloat16"}),
    "tensor-tied-biased": Case({"tensor": 2}, config=TIED | ODD_VOCABULARY | BIASED),
    "tensor-head-norms": Case({"tensor": 2}, "qwen3"),
    "tensor-soft-caps": Case({"tensor": 2}, "gemma2"),
    "tensor-experts": Case({"tensor": 2}, "mixtral", most_held=0.95),
    "tensor-plain": Case({"tensor": 2}, settings={"share_prefixes": False}, path="rows"),
    "tensor-adapter": Case({"tensor": 2}, config=TIED, adapter=[*LINEARS, "lm_head", "embed_tokens"]),
    "sequence-recompute": Case(SEQUENCE, "gemma3_text", settings={"recompute": True}),
    "sequence-head-bias": Case(SEQUENCE, "phi"),
    "sequence-compiled": Case(SEQUENCE, config={"num_hidden_layers": 1}, settings={"compile": True}),
    "sequence-adapter": Case(SEQUENCE, config=BIASED, adapter=LINEARS),
    "context-window": Case({"context": 2}, "mistral", {"num_key_value_heads": 1}, settings={"recompute": True}),
    "context-sinks": Case({"context": 2}, "gpt_oss"),
    "context-longrope": Case({"context": 2}, config={"rope_parameters": LONG_ROPE}),
    "pipeline-longrope": Case({"pipeline": 2}, config={"rope_parameters": LONG_ROPE}),
    "context-gpt2": Case({"context": 2}, "gpt2"),
    "pipeline-scaled-embedding": Case({"pipeline": 2}, "granite", TIED),
    "pipeline-window": Case({"pipeline": 2}, "gemma2", settings={"recompute": True}),
    "pipeline-plain": Case({"pipeline": 2}, settings={"share_prefixes": False}, path="rows"),
    "pipeline-delta-nets": Case({"pipeline": 2}, "qwen3_5_text"),
    "context-chunks": Case({"context": 2}, "llama4"),
    "tensor-towers": Case({"tensor": 2}, "mistral3", most_held=0.95),
    "pipeline-adapter-bf16": Case({"pipeline": 2}, adapter=LINEARS, options={"dtype": "bfloat16"}),
    "pipeline-bf16": Case({"pipeline": 2}, config=TIED, options={"dtype": "bfloat16"}),
    "interleaved": Case(INTERLEAVED, config=TIED | DEEP),
    "hybrid": Case({"replicate": 2}, config=TIED, processes=4),
    "shard-sequence": Case(SEQUENCE, config=TIED | ODD_VOCABULARY | BIASED, processes=4),
    "shard-context": Case({"context": 2}, "qwen3", processes=4),
    "shard-interleaved": Case(INTERLEAVED, config=TIED | DEEP, settings={"recompute": True}, processes=4),
    "sequence-context": Case(SEQUENCE | {"context": 2}, adapter=LINEARS, processes=4),
    "sequence-pipeline": Case(SEQUENCE | {"pipeline": 2}, config=TIED, processes=4),
    "context-pipeline": Case({"context": 2, "pipeline": 2}, config=TIED, processes=4),
    "four-stages": Case({"pipeline": 4}, config=TIED | DEEP, processes=4),
}
REFUSED = {
    "pipeline-with-opaque-head": Case({"pipeline": 2}, options={"opaque_head": True}, path="forward"),
    "context-without-trees": Case({"context": 2}, "bloom", path="rows"),
    # Its head norms have a row for each head, and the plan does not split them.
    "wrong-plan": Case({"tensor": 2}, "cohere", {"use_qk_norm": True}),
}


def build_model(case, folder):
    """With no weight left at 0 or 1, where a wrong sum or a skipped load would not show."""
    model = tiny.model(case.architecture, **case.config)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    if case.config is FIRST_RANKS_EXPERTS:
        model.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 10
    model.save_pretrained(folder / "base")
    if case.adapter is None:
        return folder / "base"
    config = peft.LoraConfig(r=3, target_modules=case.adapter, target_parameters=case.stacks, init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "base"), config)
    adapted.get_input_embeddings().weight.data += 0.1 * case.own_embeddings
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=case.own_embeddings)
    return folder / "adapter"


def load(folder):
    if (folder / "adapter_config.json").exists():
        base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
        model = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
        return peft.PeftModel.from_pretrained(model, folder, is_trainable=True).eval()
    auto = tiny.auto_class(AutoConfig.from_pretrained(folder).model_type)
    return auto.from_pretrained(folder, attn_implementation="eager")


def stored(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


@pytest.fixture(scope="module")
def split(request, tmp_path_factory):
    """A function from a case's name to each rank's result, the source's folder and the saved one."""
    root, jobs, sources = tmp_path_factory.mktemp("split"), {}, {}
    cases = {name: case for name, case in (CASES | REFUSED).items() if name in selected(request, "split")}
    for name, case in cases.items():
        sources[name] = build_model(case, root / name)
        model = {"path": sources[name]} | case.settings
        arguments = {"out": root / name / "saved", "model": model, "parallel": case.parallel} | case.options
        jobs.setdefault(case.processes, {})[name] = "engine", arguments
    launches = {count: Launch(count, group, root / f"launch-{count}") for count, group in jobs.items()}

    def outcome(name):
        results = launches[cases[name].processes].results(name, ["plain path"] * (cases[name].path != "shared"))
        return results, sources[name], root / name / "saved"

    return outcome


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("case", CASES)
def test_a_split_model_equals_the_plain_computation(case, split):
    results, source, saved = split(case)
    model = load(source)
    nested = "nested" in CASES[case].options
    batch = [example for part in probe.passes(nested) for example in part]
    loss, gradients, scores = probe.plain(model, batch)
    exact = "dtype" not in CASES[case].options
    tolerance = 1e-4 if exact else 0.15

    for result in results:
        assert "refusal" not in result, result["refusal"]
        assert result["path"] == CASES[case].path
        assert result["compiled"] == CASES[case].settings.get("compile", False)
        assert result["examples"] == len(batch)
        assert result["loss"] == pytest.approx(loss, rel=tolerance)
        assert result["norm"] == pytest.approx(float(torch.nn.utils.get_total_norm(gradients.values())), rel=tolerance)
        assert (result["loss"], result["norm"]) == (results[0]["loss"], results[0]["norm"])
        tiny.assert_close_tensors(
            result["gradients"], {name: gradients[name] for name in result["gradients"]}, tolerance
        )
        for name in ("token_logps", "log_sum_sq", "logits"):
            tiny.assert_close_tensors({name: result["scores"][name]}, {name: scores[name]}, tolerance)
        if exact:
            assert torch.equal(result["scores"]["token_correct"], scores["token_correct"])
            torch.testing.assert_close(result["frozen_logits"], scores["logits"], atol=1e-4, rtol=1e-4)
    assert {name for result in results for name in result["gradients"]} == gradients.keys()
    if nested:  # each process computes its own prefixes once, where packs alone would feed 600 tokens
        assert sum(result["tokens_computed"] for result in results) < 200 + 30 * len(results)

    size = sum(weight.numel() for weight in model.parameters())
    assert max(result["held"] for result in results) <= CASES[case].most_held * size
    assert stored(saved).keys() == stored(source).keys()
    torch.testing.assert_close(load(saved).state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("case", REFUSED)
def test_the_self_check_refuses_a_split_that_would_be_wrong(case, split):
    for result in split(case)[0]:
        assert "cannot be split as parallel." in result["refusal"]
        assert "These settings would work: parallel.shard=2" in result["refusal"]
