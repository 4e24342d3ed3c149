from dataclasses import replace

import pytest
import scored
import torch
import transformers
import vision_models

from preftune.config import load_config
from preftune.core.types import Needs
from preftune.sampling import generation
from preftune.sampling.config import SampleConfig
from preftune.scoring import features, images
from preftune.scoring.engine import whole_engine
from preftune.setup.arguments import InMemory
from preftune.setup.policy import find_policy, read_corpus, with_images


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        vision_models.without_torchvision(patch)
        yield {
            family: vision_models.saved_model(tmp_path_factory.mktemp(family), family)
            for family in vision_models.FAMILIES
        }


def built(path, rows=None, **settings):
    config = load_config(None, {"model": {"path": path} | settings.pop("model", {})} | settings)
    spec, tokenizer = find_policy(
        config, InMemory(tokenizer=transformers.PreTrainedTokenizerFast.from_pretrained(path)), 1
    )
    corpus = read_corpus(config, spec.source, tokenizer, "data", rows=rows or vision_models.rows())
    return whole_engine(replace(spec, source=with_images(spec.source, config.data, tokenizer, corpus))), list(corpus)


def plain(path, engine):
    model = transformers.AutoModelForImageTextToText.from_pretrained(path, attn_implementation="eager")
    processor, loss = engine.scorer.images.processor._processor, 0
    for row in vision_models.rows():
        logps = [vision_models.plain_logp(model, processor, row, row[side]) for side in ("chosen", "rejected")]
        loss = loss + scored.example_loss(torch.stack(logps))
    loss.backward()
    return loss.item(), {name: grad for name, grad in scored.gradients(model).items() if name in engine.trainable()}


@pytest.mark.parametrize("tuned", ["none", "projector", "all"])
@pytest.mark.parametrize("family", vision_models.FAMILIES)
def test_loss_and_gradients_equal_the_models_own_forward(models, family, tuned):
    engine, batch = built(models[family], model={"tune_vision": tuned})
    assert engine.scorer.path == "shared"
    expected = plain(models[family], engine)
    for _ in range(2):  # the second time, a frozen tower's output comes from the cache
        scored.assert_same(scored.fast(engine, batch), expected)
    seeing = [name for name in expected[1] if vision_models.tiny.IN_TOWER.search(name)]
    assert (bool(seeing), any("layers" in name or "blocks" in name for name in seeing)) == (
        tuned != "none",
        tuned == "all",
    )


@pytest.mark.parametrize("settings", [{"model": {"share_prefixes": False}}, {"train": {"pack_tokens": 20}}], ids=str)
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_so_do_the_plain_path_and_small_packs(models, family, settings):
    engine, batch = built(models[family], **settings)
    scored.assert_same(scored.fast(engine, batch), plain(models[family], engine))


@pytest.mark.parametrize("fault", ["two_way", "positions"])
def test_the_self_check_finds_an_image_that_is_read_wrongly(models, monkeypatch, expect_fallback, fault):
    expect_fallback("plain path")
    if fault == "two_way":
        monkeypatch.setattr(images.architecture, "two_way_layers", lambda config: None)
    else:
        monkeypatch.setattr(images.ImageFeed, "positions", lambda self, example: None)
    path = models["gemma3" if fault == "two_way" else "qwen3_vl"]
    engine, batch = built(path)
    assert engine.scorer.path == "rows"
    scored.assert_same(scored.fast(engine, batch), plain(path, engine))


@pytest.mark.parametrize(("room", "passes"), [(2**30, 3), (0, 6)])
def test_each_image_passes_through_the_tower_once_while_there_is_room(models, monkeypatch, room, passes):
    monkeypatch.setattr(features, "_MOST_BYTES", room)
    engine, batch = built(models["qwen3_vl"])
    calls = []
    engine.scorer.model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    engine.score(batch, Needs())
    scored.fast(engine, batch)
    assert len(calls) == passes


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_sampling_equals_whole_passes(models, monkeypatch, family):
    engine, batch = built(models[family])

    def answers():
        ended, requests = [], [(replace(example, answers=()), [0]) for example in batch]
        generation.generate(engine, requests, ended.append, SampleConfig(max_tokens=6, temperature=1), ())
        return {one.request: one.tokens for one in ended}

    found = answers()
    monkeypatch.setattr(engine.scorer.scans, "used", True)
    assert answers() == found  # with the model's own cache
    monkeypatch.setattr(generation, "keeps_a_cache", lambda model: False)
    assert answers() == found
