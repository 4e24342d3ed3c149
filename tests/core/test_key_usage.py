"""The marks on the config's fields."""

import pytest

from preftune.config import Config, load_config
from preftune.core.key_usage import Command, fixed_settings, idle_keys, taken_keys

LORA = "rank alpha targets variant dropout also_train experts quantize"
SAMPLE = "count temperature top_p min_p max_tokens stop seed refill server_model"
RUN = {
    "model": "tune_vision",
    "lora": LORA,
    "reference": "sync_every sync_alpha",
    "objective": "",
    "mix": "",
    "train": "batch_size limit shuffle seed",
    "optim": "name",
}
JOB = {"lora": LORA, "objective": "", "train": "seed rehearse rehearse_model", "sample": SAMPLE}
# A stored run holds these keys. One that went missing here would count as a change, and no such run would resume.
STORED = {
    Command.OFFLINE: RUN,
    Command.ONLINE: RUN
    | {"sample": SAMPLE, "judge": "weights length_penalty", "env": "tools factory final_tools max_turns max_output"},
    Command.ROUNDS: JOB
    | {
        "judge": "function weights model server_model rubric pairwise length_penalty",
        "rounds": "count prompts reference",
    },
    Command.ANTISLOP: JOB | {"antislop": "find passes language"},
    Command.TRAINER: {"lora": LORA, "reference": "sync_every sync_alpha", "optim": "name"},
}


@pytest.mark.parametrize("command", STORED)
def test_the_fixed_settings_are_those_that_stored_runs_hold(command):
    found = {name: set(values) for name, values in fixed_settings(Config(), command).items()}
    assert found == {name: set(keys.split()) for name, keys in STORED[command].items()}


def test_a_source_is_fixed_but_for_where_its_data_lies():
    config = load_config(overrides=["mix.a.data=a.jsonl", "mix.a.weight=2"])
    assert fixed_settings(config, Command.OFFLINE)["mix"] == {"a": {"objective": None, "weight": 2, "batch_size": None}}


@pytest.mark.parametrize(
    ("command", "idle"),
    [
        (Command.OFFLINE, "sample.count sample.refill rounds.count"),
        (Command.ONLINE, "rounds.count"),
        (Command.ROUNDS, "eval.samples sample.refill"),
        (Command.SAMPLE, "mix.a eval.samples sample.refill rounds.count"),
        (Command.EVAL, "lora.quantize mix.a sample.count sample.refill rounds.count"),
    ],
)
def test_a_keys_own_mark_beats_that_of_its_section(command, idle):
    given = "lora.quantize=4bit mix.a.weight=2 train.pack_tokens=9 eval.samples=1 sample.count=2 sample.refill=1"
    assert idle_keys(load_config(overrides=[*given.split(), "rounds.count=2"]), command) == idle.split()


def test_a_default_is_idle_only_if_asked():
    config = load_config(overrides=["optim.clip=1"])
    assert (idle_keys(config, Command.EVAL), idle_keys(config, Command.EVAL, even_defaults=True)) == (
        [],
        ["optim.clip"],
    )
    assert list(taken_keys(Config, Command.EXPORT)) == ["version", "model", "data"]
