"""Commands that sample from a model that thinks before it answers."""

import json
import re

import pytest
import tiny
import torch
import yaml
from online import PROMPTS, samples_of
from runs import SGD, Crash, crash_at

import preftune
from preftune.setup import sampling

OPENS = tiny.TEMPLATE.replace("<assistant>{% endif %}", "<assistant> <think>{% endif %}")
CLOSES = OPENS.replace("<think>", "<think> </think>")
END = len(tiny.VOCABULARY) + 1  # of a thought


def saved_thinker(folder, template=OPENS, context=1024):
    """A random model, which soon ends its thought and then its answer."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template = template
    model = tiny.model("phi", vocab_size=len(tokenizer), max_position_embeddings=context)
    with torch.no_grad():
        model.lm_head.bias[[END, END - 1, tokenizer.eos_token_id]] = torch.tensor([2.0, -20.0, 1.5])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return saved_thinker(tmp_path_factory.mktemp("thinker"))


def words(prompt, final_answer, thought):
    return 100 * len(final_answer.split()) + len(thought.split())


def grpo(model, out, **settings):
    usual = {"train": {"batch_size": 2, "max_steps": 2}, "optim": SGD, "eval": {"holdout": 0}, "log": {"samples": 1}}
    return preftune.train(**{"model": model, "data": PROMPTS, "out": out, "judge": words} | usual | settings)


def max_tokens(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())["sample"]["max_tokens"]


def test_a_judge_gets_both_parts_and_the_default_fills_the_context(thinker, tmp_path, caplog):
    run = grpo(thinker, tmp_path / "run")
    answers = [answer for row in samples_of(run) for answer in row["answers"]]
    for answer in answers:
        ids = answer["token_ids"]
        end = ids.index(END) if END in ids else len(ids)
        thought, final = (
            sum(token < tiny.VOCABULARY.index("<unk>") for token in part) for part in (ids[:end], ids[end:])
        )
        assert answer["reward"] == 100 * final + thought
    assert {answer["reward"] >= 100 for answer in answers} == {False, True}
    assert 1000 < max_tokens(run) < 1024
    assert "mid-thought" not in caplog.text


def test_a_model_whose_template_closes_the_thought_keeps_the_usual_default(tmp_path):
    model = saved_thinker(tmp_path / "m", CLOSES, context=20_000)
    assert max_tokens(grpo(model, tmp_path / "closed", train={"max_steps": 1, "batch_size": 1})) == 512
    opened = {"data": {"path": PROMPTS, "template": OPENS}, "train": {"max_steps": 1, "batch_size": 1}}
    assert max_tokens(grpo(model, tmp_path / "opened", **opened)) == 8192


def test_a_resumed_run_keeps_the_value_that_it_began_with(thinker, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Crash):  # noqa: PT012
        patch.setattr(sampling, "THINKING_TOKENS", 512)
        grpo(thinker, tmp_path / "run", callbacks=[crash_at(2)], checkpoint={"every": 1})
    assert max_tokens(grpo(thinker, tmp_path / "run", resume=True, checkpoint={"every": 1})) == 512


@pytest.mark.parametrize("command", ["train", "sample"])
def test_answers_that_are_cut_off_in_mid_thought_are_warned_of_at_once_and_once(thinker, tmp_path, caplog, command):
    settings = {"sample": {"max_tokens": 1}}
    if command == "train":
        warned = []
        grpo(
            thinker, tmp_path / "run", callbacks=[lambda line: warned.append("mid-thought" in caplog.text)], **settings
        )
        assert warned[0]
    else:
        preftune.sample(model=thinker, data=PROMPTS, out=tmp_path / "s.jsonl", **settings)
        assert int(re.search(r"of (\d+) answers were cut", caplog.text)[1]) < 240  # before all are sampled
    assert caplog.text.count("mid-thought, so they have no final answer. Raise sample.max_tokens from 1,") == 1


def test_answers_in_a_journal_of_an_earlier_release_are_split_when_they_are_read(thinker, tmp_path):
    def failing(prompt, answer):
        return 1 / (answer == "Yes.")

    settings = {"model": thinker, "data": PROMPTS[:3], "sample": {"max_tokens": 40}}
    with pytest.raises(preftune.InputError):
        preftune.sample(out=tmp_path / "old.jsonl", judge=failing, **settings)
    header, *lines = (journal := tmp_path / "old.jsonl.partial").read_text().splitlines()
    old = [[key, {name: one[name] for name in ("tokens", "text", "ended")}] for key, one in map(json.loads, lines)]
    journal.write_text("\n".join([header, *map(json.dumps, old), ""]))
    files = [preftune.sample(out=tmp_path / name, judge=words, **settings) for name in ("old.jsonl", "new.jsonl")]
    assert (len(old), files[0].read_text()) == (12, files[1].read_text())
