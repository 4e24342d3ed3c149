"""Tiny multimodal models with working processors, images for them, and the plain computation on those."""

import json
import sys
from importlib import import_module

import numpy as np
import tiny
import torch
import transformers
from PIL import Image

MARKS = ["<image>", "<boi>", "<eoi>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|video|>"]
MARKS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)] + ["<break>", "<audio>"]
IDS = {mark: len(tiny.VOCABULARY) + number for number, mark in enumerate(MARKS)}
SIZE = len(tiny.VOCABULARY) + len(MARKS)
TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}> {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %} </s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
_QWEN = (
    "Qwen3VLProcessor",
    "<boi><image><eoi>",
    {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 256, "longest_edge": 1024},
    },
    {},
    {"vision_start_token_id": IDS["<boi>"], "video_token_id": IDS["<|video|>"]},
)
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
# The processor's class, what the template writes, and the settings of image processor, processor and model.
FAMILIES = {
    "idefics3": (
        "Idefics3Processor",
        "<image>",
        {"image_processor_type": "Idefics3ImageProcessor"} | _TILES,
        {"image_seq_len": 4},
        {},
    ),
    "smolvlm": (
        "SmolVLMProcessor",
        "<image>",
        {"image_processor_type": "SmolVLMImageProcessor"} | _TILES,
        {"image_seq_len": 4},
        {},
    ),
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "gemma3": (
        "Gemma3Processor",
        "<boi>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        {"image_seq_length": 16},
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": (
        "Gemma4Processor",
        "<image>",
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
        {},
        {},
    ),
    "mistral3": (
        "PixtralProcessor",
        "<image>",
        {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 16}},
        {
            "patch_size": 4,
            "spatial_merge_size": 2,
            "image_token": "<image>",
            "image_break_token": "<break>",
            "image_end_token": "<eoi>",
        },
        {},
    ),
}


def without_torchvision(patch):
    """Pixtral's processor imports one function from a module that needs torchvision. Its Pillow twin has it too."""
    if not transformers.utils.is_torchvision_available():
        package = "transformers.models.pixtral"
        patch.setitem(
            sys.modules, f"{package}.image_processing_pixtral", import_module(f"{package}.image_processing_pil_pixtral")
        )
        patch.setattr(transformers, "PixtralProcessor", import_module(f"{package}.processing_pixtral").PixtralProcessor)


def saved_model(folder, family):
    kind, written, of_images, of_processor, of_model = FAMILIES[family]
    text, tower = (dict(part) for part in tiny.MULTIMODAL[family])
    text = tiny.COMMON | text | {"vocab_size": SIZE, "max_position_embeddings": 512}
    if family == "gemma4":
        text |= {"vocab_size_per_layer_input": SIZE, "use_bidirectional_attention": "vision"}
        tower |= {"position_embedding_size": 64}
    if family.startswith("qwen"):
        text["rope_parameters"] = tiny.M_ROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=tower | {"initializer_range": 0.1}, **of_model
    )
    config.image_token_id = IDS["<image>"]
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if family == "gemma3":  # it starts at zero, which would make all images alike
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": MARKS})
    tokenizer.chat_template = TEMPLATE.replace("PICTURE", written)
    tokenizer.save_pretrained(folder)
    described = json.loads((folder / "tokenizer_config.json").read_text())
    described |= {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "video_token": "<|video|>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(described | dict.fromkeys(("audio_token", "boa_token", "eoa_token", "pad_token"), "<audio>"))
    )
    settings = {"processor_class": kind, "image_processor": of_images} | of_processor
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return str(folder)


def image(seed, size=(32, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def rows():
    """Equal text with different images, one image under two questions and after text, several, and none."""
    pair = {"chosen": "good w1 w2 w3 w4 w5", "rejected": "good w6"}
    return [
        {"prompt": "w7 w8", "images": [image(0)]} | pair,
        {"prompt": "w7 w8", "images": [image(1)]} | pair,
        {"prompt": "w9", "images": [image(0)]} | pair,
        {"prompt": "w7 <image> w8 <image>", "images": [image(2, (16, 32)), image(0)]} | pair,
        {"prompt": "w7 w8"} | pair,
    ]


def plain_logp(model, processor, row, answer):
    """The model's own forward on what its own processor makes of one chat. `processor` is transformers'."""
    images = row.get("images", [])
    said = row["prompt"] if "<image>" in row["prompt"] else "<image>" * len(images) + row["prompt"]
    parts = [part for text in said.split("<image>") for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    opening = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], tokenize=False, add_generation_prompt=True
    )
    inputs = processor(text=[f"{opening} {answer} </s>"], images=[images] if images else None, return_tensors="pt")
    length = len(answer.split()) + 1
    logps = model(**inputs).logits[0, -length - 1 : -1].log_softmax(-1)
    return logps.gather(1, inputs["input_ids"][0, -length:, None]).sum()
