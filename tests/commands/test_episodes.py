import json
import threading

import pytest
import tiny
import torch
import transformers
from evaluation.cases import result_of
from online import assert_replays, samples_of, sequences
from runs import SGD, Crash, assert_identical, column, crash_at
from scripted import CALL, add
from templates import tokenizer_for

import preftune
from preftune import InputError
from preftune.sampling import generation
from preftune.sampling.decoding import step

TASKS = [{"secret": number} for number in range(50)]
# An earlier answer loses what the generation prompt began it with, and the last question is marked.
REWRITING = (
    "<s>{% for m in messages %}<{{ m.role }}> {{ 'w9 ' if loop.last and m.role == 'user' }}{{ m.content }} </s>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


class Game:
    """Three turns, and a point for each that begins with `good`."""

    def reset(self, secret, **row):
        self.answers = []
        return f"w{secret} w1"

    def reply(self, answer):
        self.answers.append(answer)
        return " ".join(["w3"] * (1 + len(answer) % 7)) if len(self.answers) < 3 else None

    def get_reward(self):
        return sum(answer.startswith("good") for answer in self.answers) / 3


@pytest.fixture
def episodes(speaker, tmp_path):
    usual = {
        "train": {"batch_size": 3, "max_steps": 2},
        "sample": {"count": 4, "max_tokens": 60},
        "env": {"factory": Game},
        "optim": SGD,
        "eval": {"holdout": 0},
        "log": {"samples": 1},
    }

    def run(folder="run", **settings):
        settings |= {name: section | settings.get(name, {}) for name, section in usual.items()}
        return preftune.train(**{"model": speaker, "data": TASKS, "out": tmp_path / folder} | settings)

    return run


def plain_entropy(folder, rows):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), []
    for context, tokens in (turn for row in rows for answer in row["answers"] for turn in sequences(row, answer)):
        logps = model(torch.tensor([context + tokens])).logits[0, len(context) - 1 : -1].log_softmax(1)
        found.append(-(logps.exp() * logps).sum(1))
    return torch.cat(found).mean().item()


@pytest.mark.parametrize("template", ["auto", REWRITING], ids=["appending", "rewriting"])
@pytest.mark.parametrize("architecture", [None, "gemma2", "gpt_oss", "qwen3_5_text"])
def test_episodes_are_sampled_and_trained_as_one_sequence_a_turn(
    episodes, speaker, tmp_path, monkeypatch, template, architecture
):
    monkeypatch.setattr(step, "_MOST_QUERIES", 3)
    model = tiny.saved_model(tmp_path / "m", architecture) if architecture else speaker
    settings = {"data": {"path": TASKS, "template": template}, "sample": {"max_tokens": 120}}
    run = episodes(model=model, judge=lambda prompt, answer: len(answer) / 50, train={"pack_tokens": 64}, **settings)
    first = [row for row in samples_of(run) if row["step"] == 1]
    answers = [answer for row in first for answer in row["answers"]]
    assert any(answer["episode"]["turns"] > 1 and not all(answer["scored"]) for answer in answers)
    assert any("branches" in answer for answer in answers) == (template == REWRITING)
    assert column(run, "entropy")[0] == pytest.approx(plain_entropy(model, first), rel=1e-4)
    assert_replays(run, model, sample={"max_tokens": 120})


def test_each_token_goes_through_the_sampler_once(speaker, tmp_path, monkeypatch):
    fed, real = [], step.Step.__init__
    monkeypatch.setattr(generation, "decodes_as_it_scores", lambda engine: True)  # its check feeds tokens too

    def counted(self, *arguments):
        real(self, *arguments)
        fed.append(len(self.tokens))

    monkeypatch.setattr(step.Step, "__init__", counted)
    path = preftune.sample(
        model=speaker, data=TASKS[:1], out=tmp_path / "s.jsonl", env={"factory": Game}, sample={"count": 1}
    )
    (answer,) = json.loads(path.read_text())["answers"]
    assert (answer["episode"]["turns"], sum(fed)) == (3, len(answer["token_ids"]) - 1)


def test_a_slow_environment_holds_up_no_other(speaker, tmp_path):
    others_ended = threading.Event()

    class Waiting(Game):
        def reset(self, secret):
            self.waits = secret == 0
            return super().reset(secret)

        def reply(self, answer):
            assert not self.waits or others_ended.wait(20)
            return super().reply(answer)

        def get_reward(self):
            others_ended.set()
            return 1

    settings = {"env": {"factory": Waiting}, "sample": {"count": 1}}
    path = preftune.sample(model=speaker, data=TASKS[:2], out=tmp_path / "s.jsonl", **settings)
    assert [json.loads(line)["answers"][0]["episode"]["turns"] for line in path.read_text().splitlines()] == [3, 3]


def test_a_crashed_environment_loses_no_step_and_a_killed_run_resumes(episodes, monkeypatch):
    settings = {"train": {"max_steps": 4}, "optim": {"name": "adamw", "lr": 1e-3}, "checkpoint": {"every": 3}}
    whole, steps, real = episodes("whole", **settings), [], Game.reply
    with monkeypatch.context() as patch:
        patch.setattr(Game, "reply", lambda self, answer: real(self, answer) if len(steps) < 2 else 1 / 0)
        with pytest.raises(InputError, match=r"failed in reply, on the data, row \d+: Zero"):
            episodes(callbacks=[steps.append], **settings)
    with pytest.raises(InputError, match=r"env\.max_turns was 20 and is now 2"):
        episodes(resume=True, env={"max_turns": 2}, **settings)
    with pytest.raises(Crash):
        episodes(resume=True, callbacks=[crash_at(4)], **settings)
    resumed = episodes(resume=True, **settings)
    assert_identical(resumed, whole)
    assert samples_of(resumed) == samples_of(whole)


def test_trls_reward_functions_see_the_environments_and_the_whole_episode(episodes):
    class Other(Game):
        pass

    def from_environment(environments, **kwargs):
        return [len(one.answers) + 10 * isinstance(one, Other) for one in environments]

    def from_keywords(completions, **kwargs):
        return [len(one.answers) for one in kwargs["environments"]]

    def turns(prompts, completions, **kwargs):
        assert all(prompt[-1]["content"].endswith(" w1") for prompt in prompts)
        return [sum(turn["role"] == "assistant" for turn in one) for one in completions]

    rows = [task | {"environment": "ab"[task["secret"] % 2], "prompt": "w5 "} for task in TASKS[:3]]
    judges, env = [from_environment, from_keywords, turns], {"factory": {"a": Game, "b": Other}}
    run = episodes(data=rows, judge=judges, env=env, train={"max_steps": 1, "shuffle": "none"})
    found = [list(row["answers"][0]["rewards"].values())[:3] for row in samples_of(run)]
    assert found == [[3, 3, 3], [13, 3, 3], [3, 3, 3]]
    with pytest.raises(InputError, match="row 2: its `environment` is 'b'"):
        episodes("other", data=rows, env={"factory": {"a": Game}})


def test_success_rises_and_the_report_eval_and_sample_show_whole_episodes(episodes, speaker, tmp_path):
    (data := tmp_path / "tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in TASKS))
    settings = {"train": {"batch_size": 6, "max_steps": 10}, "optim": {"name": "adamw", "lr": 2e-3}}
    run = episodes(data=data, eval={"holdout": 0.5}, **settings)
    result, page = result_of(run), (run.path / "report.html").read_text()
    assert (result["verdict"], result["prompts"], result["samples/turns"]) == ("better", 25, 3)
    assert result["samples/success"] > result["samples/success_before"]
    assert all(text in page for text in ("3 turns · 0 tool errors", "user: w3", "environment: w"))
    with pytest.raises(InputError, match=r"only if you repeat it\. If you trust the run, add env\.factory=\S+:Game"):
        preftune.evaluate(run.path)
    again = preftune.evaluate(run.path, env={"factory": Game})
    assert again["samples/reward_change"] == pytest.approx(result["samples/reward_change"])

    scored = preftune.sample(model=speaker, data=data, out=tmp_path / "s.jsonl", env={"factory": Game})
    offline = preftune.train(model=speaker, data=scored, out=tmp_path / "dpo", train={"max_steps": 1})
    assert column(offline, "loss") == pytest.approx([0.6931], abs=1e-3)


def test_rows_that_are_all_alike_are_tasks_for_the_environment_to_draw(episodes):
    run = episodes(data=[{"prompt": "w1", "secret": 2}] * 3, train={"max_steps": 1})
    assert len({str(row["answers"]) for row in samples_of(run)}) == 3


def test_rows_with_one_prompt_stay_on_one_side_of_the_holdout(episodes):
    rows = [{"id": number, "prompt": f"w{number % 12} ", "secret": 1} for number in range(36)]
    run = episodes(data=rows, eval={"holdout": 0.25}, train={"batch_size": 27, "max_steps": 1}, sample={"count": 2})
    held_out = {one["prompt"] for one in json.loads((run.path / "evaluation.json").read_text())["samples"]}
    trained = {row["prompt"] for row in samples_of(run)}
    assert (len(held_out), len(trained), held_out & trained) == (3, 9, set())


def test_every_command_reuses_its_environments_and_closes_them(episodes, speaker, tmp_path):
    made, still_open = [], set()

    class Held(Game):
        def __init__(self):
            made.append(self)
            still_open.add(self)

        def close(self):
            still_open.remove(self)

    (data := tmp_path / "tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in TASKS))
    env = {"factory": Held}
    run = episodes(data=data, env=env, eval={"holdout": 0.1, "skills": False})
    assert (len(made), still_open) == (12, set())
    with pytest.raises(Crash):
        episodes("crashed", env=env, callbacks=[crash_at(1)])
    preftune.evaluate(run.path, env=env)
    preftune.sample(model=speaker, data=TASKS[:2], out=tmp_path / "s.jsonl", env=env)
    preftune.plan(model=speaker, data=data, env=env)
    assert (len(made) > 24, still_open) == (True, set())


def test_episodes_that_run_out_of_tokens_say_whose_tokens_those_were(episodes, caplog):
    class Wordy(Game):
        def reply(self, answer):
            return "w3 " * 70

    run = episodes(env={"factory": Wordy}, train={"max_steps": 1})
    assert column(run, "episodes/environment_tokens") == [73]
    assert "`length` counts, and tools' results and replies took 73. Both count towards the limit" in caplog.text


def test_a_model_that_is_trained_with_tools_or_exported_carries_a_response_template(tmp_path):
    tokenizer = tokenizer_for("qwen2_5")
    model = tiny.model(vocab_size=len(tokenizer), max_position_embeddings=2048, eos_token_id=tokenizer.eos_token_id)
    model.save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    usual = {"model": tmp_path / "m", "data": [{"prompt": "Go."}], "judge": lambda prompt, answer: len(answer)}
    usual |= {"sample": {"count": 2, "max_tokens": 3}, "eval": {"holdout": 0}}
    with_tools = preftune.train(out=tmp_path / "tools", env={"tools": [add]}, **usual)
    plain = preftune.train(out=tmp_path / "plain", **usual)
    folders = with_tools.model_path, preftune.export(plain.path, out=tmp_path / "export"), plain.model_path
    *knowing, other = map(transformers.AutoTokenizer.from_pretrained, folders)
    for one in knowing:
        (call,) = one.parse_response(CALL % ("add", '{"first": 1}') + "<|im_end|>", prefix="")["tool_calls"]
        assert call["function"] == {"name": "add", "arguments": {"first": 1}}
    assert other.response_template is None
