"""SFT learns every assistant turn, in the context that it had. The plain computation takes one sequence a turn."""

import json
import os
import signal

import pytest
import scored
import tiny
import torch
import transformers
import vision_models
from data_helpers import assistant, plain, prepared, user
from runs import column

from preftune.core.yaml_text import dump_yaml, read_yaml
from preftune.objectives import build_objective
from preftune.scoring.output import make_scores

TURNS = (
    "<s>{% for m in messages %}<{{ m.role }}> SAID </s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
TEMPLATES = {
    "appends": TURNS.replace("SAID", "{{ m.content }}"),
    "drops earlier thoughts": TURNS.replace("SAID", "{{ m.content if loop.last else m.content.split('w0')[-1] }}"),
    "marks the last question": TURNS.replace(
        "SAID", "{{ 'w9 ' * (loop.revindex < 3 and m.role == 'user') + m.content }}"
    ),
}
CHATS = [
    [user("w1"), assistant("w2 w0 good"), user("w3"), assistant("w4 w5 w0 bad"), user("w6"), assistant("w7 w0 good")],
    [user("w1"), assistant("bad", weight=0), user("w2"), assistant("w3 w0 w4"), user("w5"), assistant("w6", weight=0)],
    [{"role": "system", "content": "w8"}, assistant("w2 w0 good"), user("w3"), assistant("w4")],
    [user("w5"), assistant("good")],
]


def plain_sft(model, encode, chats):
    logps = []
    for chat in chats:
        for place, turn in enumerate(chat):
            if turn["role"] == "assistant" and turn.get("weight") != 0:
                inputs, length = encode(chat[:place], f" {turn['content']} </s>"), len(turn["content"].split()) + 1
                rows = model(**inputs).logits[0, -length - 1 : -1].log_softmax(-1)
                logps.append(rows.gather(1, inputs["input_ids"][0, -length:, None]))
    loss = -torch.cat(logps).mean()
    loss.backward()
    return loss.item(), scored.gradients(model)


def fast_sft(engine, batch):
    objective = build_objective({"name": "sft"})
    loss_of = objective.begin(batch, None)
    losses = []

    def pack_loss(pack, readout, totals):
        losses.append(loss_of(make_scores(pack.examples, pack.positions, readout, None), totals))
        return losses[-1]

    engine.backward(batch, objective.needs, pack_loss)
    return sum(loss.item() for loss in losses), scored.gradients(engine.scorer.model)


@pytest.mark.parametrize("settings", [{}, {"pack_tokens": 8}, {"share_prefixes": False}], ids=str)
@pytest.mark.parametrize("template", TEMPLATES)
def test_loss_and_gradients_equal_one_sequence_a_turn(template, settings):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATES[template]

    def encode(history, said):
        opening = tokenizer.apply_chat_template(history, tokenize=False, add_generation_prompt=True)
        return {"input_ids": torch.tensor([tokenizer.encode(opening + said, add_special_tokens=False)])}

    corpus = prepared([{"messages": chat} for chat in CHATS], tokenizer)
    assert bool(corpus[0].answers[0].branches) == (template != "appends")
    expected = plain_sft(tiny.model(), encode, CHATS)
    scored.assert_same(fast_sft(scored.engine_for(tiny.model(), **settings), list(corpus)), expected)
    dumped = json.loads(json.dumps([corpus.canonical(index) for index in range(len(corpus))]))
    again = prepared(dumped, tokenizer)
    assert (list(map(plain, again)), again.fingerprint) == (list(map(plain, corpus)), corpus.fingerprint)


@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_so_they_do_with_images_in_later_turns(tmp_path, family, shares):
    from scoring.test_images import built

    images, path = (
        [vision_models.image(0), vision_models.image(1, (16, 32))],
        vision_models.saved_model(tmp_path, family),
    )
    asked = [user([{"type": "image"}, {"type": "text", "text": f" w{number}"}]) for number in (1, 2)]
    chat = [user("w3"), assistant("w4"), asked[0], assistant("good w5"), asked[1], assistant("bad"), *CHATS[3]]
    engine, batch = built(
        path, [{"messages": chat, "images": images}], model={"share_prefixes": "auto" if shares else False}
    )
    processor = engine.scorer.images.processor._processor

    def encode(history, said):
        opening = processor.tokenizer.apply_chat_template(history, tokenize=False, add_generation_prompt=True)
        shown = images[: sum(turn in asked for turn in history)]
        return processor(text=[opening + said], images=[shown] if shown else None, return_tensors="pt")

    model = transformers.AutoModelForImageTextToText.from_pretrained(path, attn_implementation="eager")
    loss, gradients = plain_sft(model, encode, [chat])
    trained = {name: gradient for name, gradient in gradients.items() if name in engine.trainable()}
    scored.assert_same(fast_sft(engine, batch), (loss, trained))


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_preferences_between_answers_of_several_branches(train, tmp_path, objective):
    (template := tmp_path / "t.jinja").write_text(TEMPLATES["drops earlier thoughts"])
    rows = [{"prompt": [user(f"w{n}")], "chosen": CHATS[0][1:], "rejected": CHATS[1][1:4]} for n in range(1, 5)]
    data = {"path": tiny.write_rows(tmp_path / "pairs.jsonl", rows), "template": template}
    settings = {"data": data, "objective": objective, "train": {"max_steps": 2, "batch_size": 4}}
    losses = column(train("tree", **settings), "loss")
    assert losses == pytest.approx(column(train("live", reference={"mode": "live"}, **settings), "loss"), abs=1e-5)
    assert losses[0] == pytest.approx({"dpo": 0.693147, "kto": 0.5}[objective], abs=1e-5)
    assert losses[1] < losses[0]


def test_a_run_of_an_earlier_release_goes_on_with_the_last_turn_alone(train, tmp_path):
    def stop(line):
        if line["step"] == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    path = tiny.write_rows(tmp_path / "chats.jsonl", [{"messages": CHATS[0]}] * 4)
    settings = {"objective": "sft", "train": {"max_steps": 3, "batch_size": 1}}
    whole = train("whole", data={"path": path, "turns": "last"}, **settings)
    stored = train("old", data={"path": path, "version": 1}, callbacks=[stop], **settings).path / "config.yaml"
    config = read_yaml(stored)
    del config["data"]["version"], config["data"]["turns"]
    stored.write_text(dump_yaml(config))
    assert column(train("old", data=path, resume=True, **settings), "loss") == column(whole, "loss")
    assert column(train("new", data=path, **settings), "loss") != column(whole, "loss")
