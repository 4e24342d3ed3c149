import pytest
import tiny
import transformers
from own_model import OwnConfig, OwnModel

from preftune import InputError
from preftune.models import architecture


def test_the_blocks_are_the_decoders_even_beside_a_larger_tower():
    text = tiny.COMMON | tiny.ARCHITECTURES["gemma3_text"]
    vision = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 32, "patch_size": 2})
    model = transformers.AutoModelForCausalLM.from_config(config)
    assert architecture.towers(model) == [model.model.vision_tower, model.model.multi_modal_projector]
    assert architecture.blocks(model) is model.model.language_model.layers


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_a_text_model_has_its_blocks_and_no_tower(name):
    model = tiny.model(name)
    assert (len(architecture.blocks(model)), architecture.towers(model)) == (2, [])
    assert architecture.stateful_layers(model.config) == {"lfm2": ["conv"], "qwen3_5_text": ["linear_attention"]}.get(
        name, []
    )


def test_a_class_without_blocks_is_told_so():
    with pytest.raises(InputError, match="no list of blocks"):
        architecture.blocks(OwnModel(OwnConfig()))
