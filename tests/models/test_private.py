"""Private names of torch, transformers and peft: each is tried here, and used in one module alone."""

import ast
from datetime import timedelta
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from torch.distributed.tensor import DTensor

import preftune


def use_torch(private):
    layer, ones = torch.nn.Linear(8, 8), torch.ones(8, 8)
    private.mark_dynamic(ones.clone(), 0)
    with private.compiling_backward_too(8):
        assert issubclass(private.compile_error(), Exception)
    assert private.pytree.tree_unflatten(*private.pytree.tree_flatten((1, [2]))) == (1, [2])
    assert private.pytree.tree_leaves(private.pytree.tree_map_only(int, str, [1])) == ["1"]
    assert private.own_parameters(layer).keys() == {"weight", "bias"}
    assert (private.has_hooks(layer), private.has_hooks(layer.weight)) == (False, False)
    if torch.backends.mkldnn.is_available():
        assert torch.equal(private.onednn_linear(ones, private.onednn_reordered(ones, 8)), 8 * ones)
    assert callable(DTensor.__create_chunk_list__)
    with pytest.raises(ValueError, match="process group"):
        private.set_collective_timeout(timedelta(seconds=1))


def use_transformers(private):
    model = tiny.model("mixtral")
    experts = model.model.layers[0].mlp.experts
    assert private.model_class(model.config, transformers.AutoModelForCausalLM) is type(model)
    assert private.optional_file(str(Path(__file__).parent), "absent.json", None) is None
    assert private.attention_of(model.config) == "eager"
    assert "_weight_conversions" in Path(transformers.core_model_loading.__file__).read_text()
    assert private.names_kept_in_fp32(tiny.model("deepseek_v3"), torch.bfloat16)
    assert (private.brings_code(model), private.is_ignored_on_load(model, "lm_head.weight")) == (False, False)
    rows = private.grouped_linear(torch.ones(4, 32), experts.gate_up_proj, torch.arange(1, 5).int(), False)
    assert private.expert_output(experts, private.expert_activation(experts, rows), None).shape == (4, 48)


def use_peft(private):
    assert private.peft_refuses_mamba_layer(tiny.model("falcon_h1"), "out_proj")


@pytest.mark.parametrize("use", [use_torch, use_transformers, use_peft])
def test_private_names_are_where_they_were(use):
    library = use.__name__.removeprefix("use_")
    try:
        use(import_module(f"preftune.models.private.{library}"))
    except Exception as error:
        pytest.fail(f"{library} {version(library)} has changed a name in models/private/{library}.py: {error!r}")


def test_no_other_module_uses_one():
    files = [file for file in Path(preftune.__file__).parent.rglob("*.py") if file.parent.name != "private"]
    nodes = [(file.name, node) for file in files for node in ast.walk(ast.parse(file.read_text()))]
    ours = {"_replace", "_asdict", "_fields", "_exit", "_name_or_path"}  # Python's, and a key of config.json
    ours |= {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    used = set()
    for file, node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
            ours.add(node.attr)
        elif isinstance(node, ast.Attribute):
            used.add((file, node.attr))
        elif isinstance(node, ast.ImportFrom):
            used |= {(file, name) for name in (*node.module.split("."), *(alias.name for alias in node.names))}
    assert {(file, name) for file, name in used if name[0] == "_" and name[:2] != "__" and name not in ours} == set()
