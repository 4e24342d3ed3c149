"""The GPU path on tensors that have a shape and a device but no data."""

import ctypes
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from scored import engine_for
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from preftune.core.types import Needs
from preftune.scoring import head
from preftune.scoring.blocks import Blocks
from preftune.scoring.kernels.attention import flex
from preftune.scoring.packing import DEFAULT_BUDGETS, group_into_packs
from preftune.scoring.scorer import Scorer
from preftune.scoring.tree import Tree


@pytest.fixture
def fake_cuda(monkeypatch):
    """Without a GPU, torch has no guard that makes a CUDA device current. The CPU's does nothing, and serves."""
    if sys.platform != "linux" or torch.cuda.is_available():
        pytest.skip("this stands in for a GPU on Linux")
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    own, guards[1] = guards[1], guards[0]
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    yield torch.device("cuda:0")
    guards[1] = own


def make_fake(model, device):
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                module._parameters[name] = torch.nn.Parameter(
                    torch.empty(weight.shape, dtype=torch.bfloat16, device=device)
                )
        for name, buffer in module._buffers.items():
            module._buffers[name] = torch.empty(buffer.shape, dtype=buffer.dtype, device=device)


def packs_of(scorer, batch, device):
    return [scorer.pack(batch, group, device) for group in group_into_packs(batch, DEFAULT_BUDGETS["cuda"], share=True)]


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_the_forward_pass_traces_on_cuda_tensors(fake_cuda, architecture):
    """Autograd needs a real device. test_compiling.py traces the same blocks' backward on a CPU."""
    model = tiny.model(architecture, head_dim=16, max_position_embeddings=4096)
    scorer, backend = (
        engine_for(model, dtype=torch.bfloat16, kernels="plain").scorer,
        CompileCounterWithBackend("aot_eager"),
    )
    scorer.attention.kernel, scorer.attention.in_graph, scorer.head.compiled = "flex", True, True
    torch.compiler.reset()
    counters.clear()
    graphs = []
    with FakeTensorMode(allow_non_fake_inputs=True), torch.compiler.set_stance(force_backend=backend), torch.no_grad():
        make_fake(model, fake_cuda)
        blocks = Blocks(model, recompute=False, may_compile=True)
        blocks.compile(torch.bfloat16, trains=False, dynamic=False)
        for length in (300, 300, 600, 1000, 3000):
            (pack,) = packs_of(scorer, [tiny.example(np.arange(length) % 50, [1] * (length // 9), [3, 4])], fake_cuda)
            logps = scorer(pack, Needs()).token_logps
            assert (logps.device, logps.shape) == (fake_cuda, (length // 9 + 2,))
            graphs.append(len(backend.graphs))
    assert blocks.compiled
    assert (len(set(graphs[1:])), dict(counters["graph_break"])) == (1, {})
    assert any("flex_attention" in graph.code for graph in backend.graphs)


@pytest.mark.parametrize(("kept_chunks", "within"), [(8, True), (1, False)])
def test_a_chat_step_does_little_more_than_its_distinct_tokens_need(monkeypatch, kept_chunks, within):
    """An eighth of Llama 3.2 1B's layers and vocabulary, so that each part has its share of the work."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=16032, num_hidden_layers=2, max_position_embeddings=4096, **sizes)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", head.CHUNK_LOGITS_ON_GPU // 8)
    rng = np.random.default_rng(0)
    batch = [
        tiny.example(*(rng.integers(0, 16032, rng.integers(n // 2, 3 * n // 2)) for n in (100, 210, 210)))
        for _ in range(64)
    ]
    visited, in_place = [], {torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left.numel() * right[1]}

    def attend(query, key, value, tree, **_):
        """FlexAttention computes whole blocks, which its tables count."""
        tables = flex.mask_tables(tree, None)
        visited.append(int(tables[3].sum() + tables[5].sum()) * flex.BLOCK**2)
        return (query + key.sum() + value.sum()).transpose(1, 2)

    with torch.device("meta"):
        scorer = Scorer(transformers.LlamaForCausalLM(config), torch.bfloat16)
    scorer.attend, scorer.head.kept_chunks = attend, kept_chunks
    scorer.attention.kernel, scorer.attention.in_graph = "flex", True
    with FakeTensorMode(allow_non_fake_inputs=True), FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        make_fake(scorer.model, "cpu")
        for pack in packs_of(scorer, batch, torch.device("cpu")):
            scorer(pack, Needs()).token_logps.sum().backward()
    counted = counter.get_total_flops() + 3 * 4 * 2048 * sum(visited)

    tree = Tree([np.concatenate([e.prompt, answer.tokens[:-1]]) for e in batch for answer in e.answers])
    scored = sum(len(answer.tokens) for example in batch for answer in example.answers) - len(batch)
    in_a_block = 2048 * (2 * 2048 + 2 * 512 + 3 * 8192)
    forward = 2 * (2 * in_a_block * len(tree) + 2048 * 16032 * scored) + 2 * 4 * 2048 * int((tree.positions + 1).sum())
    assert counted >= 3 * forward
    assert (counted < 1.05 * 3 * forward) == within, counted / (3 * forward)
