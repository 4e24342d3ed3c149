import json

import peft
import pytest
import scored
import tiny
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import preftune
from preftune import InputError
from preftune.core.types import Example
from preftune.objectives import build_objective
from preftune.scoring.output import make_scores

REWARD = {"name": "reward_model"}


def classifier(family):
    config = tiny.model(family).config
    config.num_labels, config.get_text_config().pad_token_id = 1, tiny.VOCABULARY.index("<unk>")
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ("llama", "gemma2", "gpt2", "qwen3_moe", "qwen3_next", "gemma3")),
        ("llama", {"share_prefixes": False}),
        ("llama", {"pack_tokens": 12}),
    ],
)
def test_loss_and_gradients_equal_the_classifier_on_each_sequence(family, settings):
    model, objective = classifier(family), build_objective(REWARD | {"center": 0.1})
    batch = [Example(one.prompt, one.answers, 1 + n / 2, margin=n / 4) for n, one in enumerate(scored.BATCH)]
    loss = 0
    for one in batch:
        rewards = [model(torch.tensor([[*one.prompt.tolist(), *a.tokens.tolist()]])).logits[0, 0] for a in one.answers]
        pairs = [(high, low) for place, high in enumerate(rewards) for low in rewards[place + 1 :]]
        losses = [-torch.nn.functional.logsigmoid(a - b - one.margin) + 0.1 * (a + b) ** 2 for a, b in pairs]
        loss = loss + one.weight * sum(losses) / len(pairs) / len(batch)
    loss.backward()
    expected = loss.item(), scored.gradients(model)

    engine, pack_loss = scored.engine_for(model, **settings), objective.begin(batch, None)
    totals = engine.backward(
        batch,
        objective.needs,
        lambda pack, out, own: pack_loss(make_scores(pack.examples, pack.positions, out, None), own),
    )
    assert engine.scorer.path == ("rows" if "share_prefixes" in settings else "shared")
    scored.assert_same((objective.report(totals)["loss"], scored.gradients(model)), expected)


def rewards_of(model, tokenizer, rows, side):
    chats = [[{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r[side]}] for r in rows]
    inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
    with torch.no_grad():
        return model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, 0]


@pytest.mark.parametrize("rank", [None, 4])
def test_the_saved_model_gives_the_training_scores_alone_and_padded(train, tiny_model, tmp_path, rank):
    held_out = tiny.pairs(24, seed=1)
    evaluation = {"data": tiny.write_rows(tmp_path / "held.jsonl", held_out)}
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(96))
    run = train(objective=REWARD, data=rows, eval=evaluation, lora={"rank": rank}, optim={"lr": 1e-2})
    validated, tokenizer = tiny.read_metrics(run.path, "val")[-1], AutoTokenizer.from_pretrained(run.model_path)
    assert tokenizer.pad_token not in (None, tokenizer.eos_token)
    exported = preftune.export(run.path, out=tmp_path / "out", merge=bool(rank))
    models = [AutoModelForSequenceClassification.from_pretrained(exported)]
    own = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id} if rank else {}
    models.append(AutoModelForSequenceClassification.from_pretrained(run.model_path, **own))
    if rank:
        models.append(peft.AutoPeftModelForSequenceClassification.from_pretrained(run.model_path, **own))
    for model in models:
        for side in ("chosen", "rejected"):
            padded = rewards_of(model, tokenizer, held_out, side)
            alone = torch.cat([rewards_of(model, tokenizer, [row], side) for row in held_out])
            torch.testing.assert_close(padded, alone, atol=1e-4, rtol=0)
            assert float(alone.mean()) == pytest.approx(validated[f"rewards/{side}"], abs=1e-4)

    result = json.loads((run.path / "evaluation.json").read_text())["result"]
    assert (result["verdict"], result["rewards/accuracies_before"]) == ("better", 0.5)
    assert result["rewards/accuracies"] == pytest.approx(validated["rewards/accuracies"])
    assert preftune.evaluate(run.path)["rewards/margins"] == pytest.approx(result["rewards/margins"], abs=1e-4)
    preftune.export(run.path, out=tmp_path / "half", dtype="bf16")
    assert json.loads((tmp_path / "half/rescoring.json").read_text())["gain_left"] == pytest.approx(1, abs=0.1)

    # Going on from it starts at its scores, and is compared with them.
    again = train("again", model=run.model_path, objective=REWARD, eval=evaluation, optim={"lr": 1e-9})
    assert tiny.read_metrics(again.path, "val")[0]["loss"] == pytest.approx(validated["loss"], abs=1e-5)
    assert json.loads((again.path / "evaluation.json").read_text())["result"]["verdict"] == "unclear"


def test_a_stopped_run_resumes_to_the_same_losses(train):
    whole = train("whole", objective=REWARD, optim={"schedule": "constant", "warmup": 0})
    settings = {"objective": REWARD, "optim": {"schedule": "constant", "warmup": 0}}
    train(**settings, train={"max_steps": 1})
    resumed = train(**settings, resume=True)
    assert [line["loss"] for line in resumed.metrics] == [line["loss"] for line in whole.metrics]


def test_a_margin_column_is_used_and_belongs_to_the_run(train):
    def rows(margin):
        return [row | {"margin": margin} for row in tiny.pairs(4)]

    losses = [train(str(margin), objective=REWARD, data=rows(margin)).metrics[0]["loss"] for margin in (0, 5)]
    assert losses == pytest.approx([0.69, 5.0], abs=0.1)
    with pytest.raises(InputError, match="margins changed"):
        train("5", objective=REWARD, data=rows(4), resume=True)
    with pytest.raises(InputError, match=r"needs a number in `margin`.*row 1"):
        train(objective=REWARD, data=rows("wide"))
    assert train(data=rows("wide")).status == "finished"


def test_the_end_token_is_never_the_padding(train, tmp_path):
    path, tokenizer = tiny.saved_model(tmp_path / "m", pad_token_id=tiny.COMMON["eos_token_id"]), tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(path)
    saved = train(model=path, objective=REWARD).model_path
    pad = transformers.AutoConfig.from_pretrained(saved).pad_token_id
    assert pad == AutoTokenizer.from_pretrained(saved).pad_token_id != tokenizer.eos_token_id


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": [REWARD, "sft"]}, "must stand alone"),
        ({"objective": REWARD, "eval": {"samples": 4}}, "writes no answers"),
        ({"objective": REWARD, "model": tiny.model, "tokenizer": tiny.tokenizer}, "needs a `score` head"),
        ({"model": lambda: classifier("llama"), "tokenizer": tiny.tokenizer}, "is a reward model"),
    ],
)
def test_what_cannot_work_is_refused(train, settings, message):
    with pytest.raises(InputError, match=message):
        train(**{key: value() if callable(value) else value for key, value in settings.items()})
