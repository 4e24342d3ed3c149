"""The hand-written CPU layers and the choice of a matrix library."""

import copy
from types import SimpleNamespace

import pytest
import tiny
import torch
from peft import LoraConfig as PeftLora
from peft import get_peft_model
from scored import BATCH, assert_same, engine_for, fast, plain
from transformers.models.llama.modeling_llama import LlamaMLP

from preftune.scoring.kernels.cpu import fusing, layers, matmul

NEEDS_ONEDNN = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


def fused(model):
    return {type(module).__name__ for module in model.modules() if "forward" in vars(module)}


def varied(model):
    """Norms start at one, and biases and adapters at zero, which would hide a missing term."""
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def assert_exact(model, kinds, **settings):
    expected = plain(model, BATCH)
    engine = engine_for(model, pack_tokens=20, **settings)  # several packs add to one gradient
    assert fused(model) == kinds
    assert_same(fast(engine, BATCH), expected)
    engine.release()
    assert not fused(model)


LLAMA = {"Embedding", "Linear", "LlamaRMSNorm", "LlamaMLP"}


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=NEEDS_ONEDNN)])
@pytest.mark.parametrize("tied", [False, True])
def test_biases_frozen_parts_ties_and_a_padding_row(monkeypatch, onednn, tied):
    monkeypatch.setattr(matmul, "_suits_onednn", lambda *_: onednn)
    model = varied(tiny.model(mlp_bias=True, attention_bias=True, tie_word_embeddings=tied, pad_token_id=5))
    model.model.layers[1].mlp.up_proj.requires_grad_(False)
    model.model.norm.requires_grad_(False)
    assert_exact(model, LLAMA)


def test_other_families_share_only_the_layers_that_they_write_alike():
    assert_exact(varied(tiny.model("qwen3")), {"Embedding", "Linear", "Qwen3RMSNorm", "Qwen3MLP"})
    assert_exact(varied(tiny.model("gemma3_text")), {"Linear"})


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}, {"lora_bias": True}])
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_adapters_of_each_kind(options):
    adapter = PeftLora(r=2, lora_alpha=6, target_modules=["q_proj", "up_proj"], **options)
    unusual = "use_dora" in options or "lora_bias" in options
    kinds = LLAMA - {"Embedding"} - ({"LlamaMLP"} if unusual else set())
    assert_exact(varied(get_peft_model(tiny.model(), adapter)), kinds)


def test_a_changed_or_watched_layer_is_left_alone():
    class Clamped(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=0.5)) * self.up_proj(x))

    model = tiny.model()
    model.model.layers[0].mlp.__class__ = Clamped
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_exact(model, LLAMA - {"LlamaMLP"})


def test_a_wrong_gradient_is_caught_at_start(monkeypatch, caplog, expect_fallback):
    expect_fallback("plain kernel")
    monkeypatch.setattr(layers, "_add_gradient", lambda weight, left, right: layers.ensure_grad(weight))
    assert_exact(tiny.model(), set())
    assert "fused layers cannot be used here: LlamaMLP computes something else" in caplog.text


def test_less_waits_for_backward():
    def kept(model):
        weights, held = {weight.data_ptr() for weight in model.parameters()}, {}

        def note(tensor):
            held[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model.model.layers[0].mlp(model.model.norm(torch.ones(1, 50, 32, requires_grad=True)))
        return sum(tensor.numel() for pointer, tensor in held.items() if pointer not in weights) // 50

    model = tiny.model()
    ours = copy.deepcopy(model)
    fusing.fuse_layers(ours)
    assert (kept(model), kept(ours)) == (3 * 32 + 4 * 48 + 1, 2 * 32 + 2 * 48 + 1)


@NEEDS_ONEDNN
@pytest.mark.parametrize(("seconds", "gain"), [(3, 0.5), (1, 1.5)])
def test_the_gain_is_torchs_time_over_onednns(monkeypatch, seconds, gain):
    clock = [0.0]

    def taking(step):
        return lambda left, right: clock.append(clock.pop() + step)

    monkeypatch.setattr(matmul, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(torch, "mm", taking(1.5))
    monkeypatch.setattr(matmul, "_by_onednn", taking(seconds))
    assert matmul._gain_of_onednn() == gain


@NEEDS_ONEDNN
@pytest.mark.parametrize(("first", "later"), [(2.0, 0.5), (1.05, 2.0)])
def test_the_library_is_timed_once_for_a_machine(monkeypatch, first, later):
    for gain in (first, later):
        monkeypatch.setattr(matmul, "_gain_of_onednn", lambda gain=gain: gain)
        assert matmul.onednn_is_faster.__wrapped__() == (first == 2.0)


@NEEDS_ONEDNN
def test_a_large_gradient_is_added_in_parts_that_onednn_reads_quickly(monkeypatch):
    def of_dense_weights(inputs, weight, linear=matmul.onednn_linear):
        assert weight.is_contiguous() or weight.T.is_contiguous()
        return linear(inputs, weight)

    monkeypatch.setattr(matmul, "onednn_linear", of_dense_weights)
    monkeypatch.setattr(matmul, "_suits_onednn", lambda *_: True)
    monkeypatch.setattr(matmul, "_LARGEST_SUM", 1)
    total, left, right = torch.randn(1100, 8), torch.randn(5, 1100).T, torch.randn(5, 8)
    expected = total + left @ right
    torch.testing.assert_close(matmul.addmm_(total, left, right), expected)


def test_a_layer_with_two_parents():
    model = tiny.model()
    model.model.layers[1].mlp = model.model.layers[0].mlp
    assert_exact(model, LLAMA)


def test_a_weight_stored_by_columns_trains_as_one_stored_by_rows(train):
    by_rows, by_columns = tiny.model(), tiny.model()
    weight = by_columns.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T
    for name, model in (("rows", by_rows), ("columns", by_columns)):
        train(name, model=model, tokenizer=tiny.tokenizer())
    assert not torch.equal(weight, tiny.model().model.layers[0].mlp.up_proj.weight)
    tiny.assert_close_tensors(by_columns.state_dict(), by_rows.state_dict())


@pytest.mark.parametrize("shape", [(1, 5), (5, 1), (7, 3), (33, 130)])
def test_the_fast_transposition_is_the_plain_one(shape):
    matrix = torch.randn(shape)
    for view in (matrix, matrix.T, matrix[:, ::2].T):
        assert torch.equal(found := matmul.contiguous(view), view)
        assert found.is_contiguous()
