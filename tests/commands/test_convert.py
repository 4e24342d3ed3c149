"""Other trainers' configs become ones that train, and no key vanishes on the way."""

import dataclasses
import json

import distilled
import pytest
import tiny
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from online import samples_of

import preftune
from preftune.config import Config, load_config
from preftune.conversion.trainers import TRL, TRL_DISTILLATION, TRL_ONLINE, TRL_RATES
from preftune.core.foreign_keys import OURS, REASONS
from preftune.core.section import sections_in
from preftune.objectives.term import BUILTINS

BARE = {"model_name_or_path": "m", "dataset_name": "good.jsonl"}
TRL_FILE = BARE | {"loss_type": "sigmoid"}
FACTORY = {"model_name_or_path": "m", "stage": "dpo"}
GRPO = BARE | {"reward_funcs": ["my.rewards.right"]}
ONLINE_DPO = BARE | {"reward_model_path": "r"}
DISTILL = BARE | {"teacher_model_name_or_path": "t"}
GKD = DISTILL | {"lmbda": 1}
SERVED = BARE | {"teacher_model_server_url": "http://localhost:8000"}
AXOLOTL = {"base_model": "m", "rl": "dpo", "datasets": [{"path": "good.jsonl"}]}
SWIFT = {"model": "m", "rlhf_type": "dpo", "dataset": "good.jsonl"}


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(theirs, **sections):
        (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(theirs))
        text = preftune.convert("theirs.yaml", **sections)
        listed = text.partition("# No equivalent here:\n")[2].partition("#\n")[0]
        left = {line[1:].strip().partition(": ")[0] for line in listed.splitlines() if line.startswith("#")}
        return yaml.safe_load(text), left

    return run


def test_a_trl_config_converts_and_trains(command, here):
    (here / "trl.yaml").write_text(
        "model_name_or_path: m\ndataset_name: good.jsonl\noutput_dir: run\nlearning_rate: 5e-4\nbeta: 0.2\n"
        "per_device_train_batch_size: 2\ngradient_accumulation_steps: 2\nmax_steps: 2\nnum_train_epochs: 1\n"
        "gradient_checkpointing: yes\nuse_peft: true\nlora_r: 4\nlora_target_modules: [q_proj]\nlora_dropout: 0.1\n"
        "max_length: 200\nreport_to: none\nhub_token: hunter2\n"
    )
    status, text, notices = command("convert", "trl.yaml", "optim.clip=2")
    assert status == 0
    assert yaml.safe_load(text) == {
        "out": "run",
        "model": {"path": "m", "recompute": True},
        "lora": {"rank": 4, "alpha": 32, "targets": ["q_proj"]},
        "data": {"path": "good.jsonl", "max_tokens": 200, "overlong": "truncate"},
        "objective": {"name": "dpo", "beta": 0.2},
        "train": {"batch_size": 4, "max_steps": 2},
        "optim": {"lr": 5e-4, "schedule": "linear", "warmup": 0, "clip": 2},
    }
    assert "no equivalent for num_train_epochs, hub_token." in notices
    assert "#   lora_alpha: 32\n" in text
    assert "#   disable_dropout: True\n" in text
    assert "hunter2" not in text + notices
    (here / "ours.yaml").write_text(text)
    assert [line["step"] for line in preftune.train("ours.yaml").metrics if line["split"] == "train"] == [1, 2]


def test_a_grpo_config_converts_and_trains(here):
    (here / "converted_rewards.py").write_text("def size(completions, **_):\n    return [len(c) for c in completions]")
    tiny.write_rows(here / "prompts.jsonl", [{"prompt": f"w{number}"} for number in range(4)])
    theirs = {"model_name_or_path": "m", "dataset_name": "prompts.jsonl", "reward_funcs": ["converted_rewards.size"]}
    theirs |= {"num_generations": 4, "max_completion_length": 4, "beta": 0.1, "max_steps": 2, "use_peft": True}
    (here / "trl.yaml").write_text(yaml.safe_dump(theirs))
    (here / "ours.yaml").write_text(preftune.convert("trl.yaml"))
    lines = preftune.train("ours.yaml", out="run", eval={"holdout": 0}).metrics
    assert [(line["step"], "kl" in line, "reward" in line) for line in lines] == [(1, True, True), (2, True, True)]


@pytest.mark.parametrize(
    ("theirs", "trainer"),
    [
        ({"model_name_or_path": "m", "dataset": "mine", "template": "qwen", "do_train": True}, "LLaMA-Factory"),
        ({"model": "m", "dataset": "d", "template": "qwen"}, "ms-swift"),
        ({"model": "m", "dataset_name": "d", "use_peft": True}, "TRL"),
        ({"base_model": "m", "dataset_name": "d", "use_peft": True}, "TRL"),
        ({"model_name_or_path": "m", "datasets": [{"path": "d"}]}, "TRL"),
        ({"base_model": "m", "datasets": [{"path": "d"}]}, "Axolotl"),
        (BARE | {"use_peft": True, "dataset_dir": "cache"}, "TRL"),
    ],
)
def test_the_trainer_is_the_one_that_most_keys_point_to(tmp_path, theirs, trainer):
    (file := tmp_path / "theirs.yaml").write_text(yaml.safe_dump(theirs))
    text = preftune.convert(file, data="rows.jsonl", objective={"name": "sft"})
    assert f"read as a config of {trainer}." in text
    assert yaml.safe_load(text)["model"]["path"] == "m"


@pytest.mark.parametrize(
    "theirs",
    [
        GRPO | {"system_prompt": "Think."},
        SWIFT | {"system": "Think."},
        SWIFT | {"system": "system.txt"},
        FACTORY | {"default_system": "Think."},
        AXOLOTL | {"default_system_message": "Think."},
        AXOLOTL | {"datasets": [{"path": "d", "type": {"system_prompt": "Think."}}]},
    ],
)
def test_a_system_prompt_carries_over(convert, tmp_path, theirs):
    (tmp_path / "system.txt").write_text("Think.")
    ours, left = convert(theirs)
    assert (ours["data"]["system"], left) == ("Think.", set())


def test_a_prompt_column_and_a_system_prompt_reach_the_model(here):
    tiny.write_rows(here / "sums.jsonl", [{"problem": "w1", "messages": [{"role": "user", "content": "w9"}]}])
    theirs = GRPO | {"dataset_name": "sums.jsonl", "dataset_prompt_column": "problem", "system_prompt": "w2"}
    (here / "trl.yaml").write_text(yaml.safe_dump(theirs))
    data = yaml.safe_load(preftune.convert("trl.yaml"))["data"]
    row = json.loads(preftune.sample(model="m", data=data, out="s.jsonl", sample={"max_tokens": 1}).read_text())
    assert row["prompt"] == [{"role": "system", "content": "w2"}, {"role": "user", "content": "w1"}]


def test_llama_factory_datasets_are_looked_up(convert, tmp_path):
    (tmp_path / "data").mkdir()
    tiny.write_rows(tmp_path / "data" / "a.json", [{"q": "Why?", "up": "So.", "down": "No."}])
    columns = {"prompt": "q", "chosen": "up", "rejected": "down"}
    info = {"mine": {"file_name": "a.json", "columns": columns}, "far": {"hf_hub_url": "o/n", "split": "dev"}}
    (tmp_path / "data" / "dataset_info.json").write_text(json.dumps(info))
    ours, left = convert(FACTORY | {"dataset": "mine", "eval_dataset": "far", "template": "llama3"})
    assert (ours["eval"], left) == ({"data": "o/n:dev"}, {"template"})
    assert preftune.check(data=ours["data"]["path"])["ok"]


def test_axolotl_datasets_keep_their_files_splits_and_columns(convert):
    first = {"path": "json", "data_files": ["a.jsonl"], "type": {"field_prompt": "q", "prompt_format": "Q: {prompt}"}}
    second = {"path": "o/n", "split": "prefs", "field_chosen": "best"}
    ours, left = convert(AXOLOTL | {"datasets": [first, second, {"path": "o/m", "split": "train"}]})
    assert ours["data"]["path"] == ["a.jsonl", "o/n:prefs", "o/m"]
    assert ours["data"]["columns"] == {"prompt": "q", "chosen": "best"}
    assert left == {"datasets.0.prompt_format"}


def mixture(share):
    first = {"id": "o/a", "config": "default", "split": "train_sft", "columns": ["messages"], "weight": share}
    return {"model_name_or_path": "m", "max_seq_length": 9, "dataset_mixture": {"datasets": [first, {"id": "o/b"}]}}


def test_the_users_own_method_or_data_settles_what_the_file_cannot(convert):
    assert convert(BARE, objective="reward_model")[0]["optim"]["lr"] == 1e-4
    ours, _ = convert(BARE | {"per_device_train_batch_size": 4}, objective="grpo", judge="a:b", train={"batch_size": 2})
    assert (ours["judge"], ours["train"]["batch_size"]) == ({"function": "a:b"}, 2)
    assert convert(mixture(0.5), data="mixed.jsonl")[0]["data"]["path"] == "mixed.jsonl"


SFT = BARE | {"assistant_only_loss": True}
MPO = [{"name": "dpo", "beta": 0.3, "weight": 0.8}, {"name": "sft", "weight": 1}]
WITH_BCO = [{"name": "dpo", "weight": 0.5}, {"name": "bco_pair", "beta": 0.1, "reward_shift": True, "weight": 0.5}]
REWARD = TRL_FILE | {"center_rewards_coefficient": 0.01}
CASES = [
    (TRL_FILE | {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.8, 1], "beta": 0.3}, "objective", MPO),
    (TRL_FILE | {"loss_type": "simpo"}, "objective", {"name": "simpo", "beta": 0.1, "sft_weight": 1}),
    (TRL_FILE | {"cpo_alpha": 0}, "objective", {"name": "cpo", "sft_weight": 0}),
    (TRL_FILE | {"desirable_weight": 2}, "objective", {"name": "kto", "desirable_weight": 2}),
    (REWARD, "objective", {"name": "reward_model", "center": 0.01}),
    (REWARD, "optim", {"lr": 1e-4, "schedule": "linear", "warmup": 0}),
    (BARE | {"loss_type": "nll"}, "objective", {"name": "sft"}),
    (SFT, "optim", {"lr": 2e-5, "schedule": "linear", "warmup": 0}),
    (SFT | {"max_length": None}, "data", {"path": "good.jsonl"}),
    (SFT | {"max_length": None, "chat_template": "{{ x }}"}, "data", {"path": "good.jsonl", "template": "{{ x }}"}),
    (
        SFT | {"use_peft": True, "lora_modules_to_save": ["lm_head"]},
        "lora",
        {"rank": 16, "alpha": 32, "dropout": 0.05, "also_train": ["lm_head"]},
    ),
    (TRL_FILE | {"use_peft": True, "lora_dropout": 0.1, "disable_dropout": True}, "lora", {"rank": 16, "alpha": 32}),
    (TRL_FILE | {"use_peft": True, "disable_dropout": False}, "lora", {"rank": 16, "alpha": 32, "dropout": 0.05}),
    (GRPO | {"use_peft": True}, "lora", {"rank": 16, "alpha": 32, "dropout": 0.05}),
    (GRPO | {"top_k": 0}, "objective", {"name": "grpo"}),
    (GRPO, "data", {"path": "good.jsonl"}),
    (GRPO | {"loss_type": "dr_grpo"}, "objective", {"name": "dr_grpo", "scale_rewards": "group"}),
    (GRPO | {"loss_type": "cispo", "scale_rewards": False}, "objective", {"name": "cispo", "scale_rewards": "none"}),
    (
        GRPO | {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4},
        "objective",
        {"name": "grpo", "reduction": "sequence_mean", "ratio": "sequence", "epsilon": 3e-4},
    ),
    (GRPO | {"gradient_accumulation_steps": 4}, "train", {"batch_size": 4, "epochs": 3}),
    (
        GRPO | {"reward_funcs": ["think_format_reward", "a.b"], "reward_weights": [1, 2]},
        "judge",
        {"function": ["trl.rewards:think_format_reward", "a:b"], "weights": [1, 2]},
    ),
    (GRPO | {"output_dir": "out/rloo"}, "objective", {"name": "rloo", "beta": 0.05}),
    (GRPO | {"normalize_advantages": False}, "sample", {"count": 2, "max_tokens": 512, "temperature": 1}),
    (ONLINE_DPO, "sample", {"count": 2, "max_tokens": 64, "temperature": 0.9}),
    (ONLINE_DPO, "train", {"batch_size": 8, "epochs": 3}),
    (
        ONLINE_DPO | {"loss_type": "ipo", "beta": [0.2]},
        "objective",
        {"name": "ipo", "length_average": False, "beta": 0.2},
    ),
    (DISTILL, "objective", {"name": "distill", "beta": 1, "on_policy": True, "temperature": 1}),
    (DISTILL, "sample", {"max_tokens": 512, "temperature": 1}),
    (DISTILL, "data", {"path": "good.jsonl"}),
    (DISTILL | {"gradient_accumulation_steps": 2}, "train", {"batch_size": 16, "epochs": 3}),
    (DISTILL | {"use_peft": True}, "lora", {"rank": 16, "alpha": 32, "dropout": 0.05}),
    (
        DISTILL | {"temperature": 2, "beta": 0},
        "objective",
        {"name": "distill", "beta": 0, "on_policy": True, "temperature": 2},
    ),
    (DISTILL | {"temperature": 2, "top_p": 0.9}, "sample", {"max_tokens": 512, "temperature": 2, "top_p": 0.9}),
    (DISTILL | {"teacher_model_revision": "v2"}, "teacher", {"path": "t", "revision": "v2"}),
    (
        DISTILL | {"teacher_model_revision": "v2", "teacher_model_init_kwargs": '{"revision": "v3"}'},
        "teacher",
        {"path": "t", "revision": "v3"},
    ),
    (
        DISTILL | {"teacher_model_init_kwargs": {"quantization_config": {"load_in_4bit": True, "load_in_8bit": False}}},
        "teacher",
        {"path": "t", "quantize": "4bit"},
    ),
    (
        SERVED | {"beta": 0, "loss_top_k": 20, "teacher_model_name_or_path": "t"},
        "teacher",
        {"server": "http://localhost:8000", "server_model": "t", "top_k": 20},
    ),
    (GKD | {"temperature": 2}, "objective", {"name": "distill", "beta": 0.5, "on_policy": True}),
    (GKD | {"seq_kd": True}, "sample", {"max_tokens": 128, "temperature": 0.9}),
    (GKD, "optim", {"lr": 2e-5, "schedule": "linear", "warmup": 0}),
    (GKD | {"use_peft": True}, "lora", {"rank": 16, "alpha": 32}),
    (GKD | {"lmbda": 0}, "objective", {"name": "distill", "beta": 0.5, "on_policy": False}),
    (GKD | {"lmbda": 0}, "sample", None),
    (GKD | {"lmbda": 0}, "data", {"path": "good.jsonl", "turns": "last", "max_tokens": 1024, "overlong": "truncate"}),
    ({"beta": 0.2, "learning_rate": 1e-5}, "objective", {"name": "dpo", "beta": 0.2}),
    ({"loss_type": "ipo"}, "objective", {"name": "ipo"}),
    ({"teacher_model_name_or_path": "t"}, "teacher", {"path": "t"}),
    (TRL_FILE | {"dtype": "float32"}, "model", {"path": "m"}),
    (TRL_FILE | {"dtype": "float32", "bf16": False}, "model", {"path": "m", "precision": "fp32"}),
    (TRL_FILE | {"dtype": "bfloat16", "bf16": False}, "model", {"path": "m", "precision": "bf16"}),
    (BARE | {"beta": 0.2, "output_dir": "out/orpo-after-sft"}, "objective", {"name": "orpo", "beta": 0.2}),
    (mixture(1.0), "objective", {"name": "sft"}),
    (mixture(1.0), "data", {"path": ["o/a:train_sft", "o/b"], "max_tokens": 9, "overlong": "truncate"}),
    (
        TRL_FILE | {"dataset_name": None, "dataset_mixer": {"o/a": 1}, "dataset_splits": ["train_prefs", "test_prefs"]},
        "eval",
        {"data": "o/a:test_prefs"},
    ),
    (
        FACTORY | {"stage": "sft", "mask_history": True},
        "data",
        {"turns": "last", "max_tokens": 2048, "overlong": "truncate"},
    ),
    (FACTORY | {"stage": "rm"}, "objective", {"name": "reward_model"}),
    (TRL_FILE | {"sync_ref_model": True}, "reference", {"sync_every": 512}),
    (TRL_FILE | {"eval_strategy": "steps", "eval_steps": 0.1}, "eval", {"data": "good.jsonl:test", "every": 0.3}),
    (TRL_FILE | {"save_steps": 0.25, "max_steps": 40}, "checkpoint", {"every": 10}),
    (TRL_FILE | {"max_steps": "7", "gradient_accumulation_steps": "2"}, "train", {"batch_size": 16, "max_steps": 7}),
    (TRL_FILE | {"max_steps": -1}, "train", {"batch_size": 8, "epochs": 3}),
    (TRL_FILE | {"warmup_steps": 0, "warmup_ratio": 0.2}, "optim", {"lr": 1e-6, "schedule": "linear", "warmup": 0.2}),
    (FACTORY | {"pref_ftx": 0.5}, "objective", {"name": "dpo", "sft_weight": 0.5, "sft_reduction": "sequence_mean"}),
    (FACTORY | {"pref_bco_weight": 1}, "objective", WITH_BCO),
    (FACTORY | {"pref_loss": "simpo", "pref_beta": 2}, "objective", {"name": "simpo", "beta": 2, "gamma": 0.5}),
    (FACTORY | {"stage": "kto", "kto_rejected_weight": 3}, "objective", {"name": "kto", "undesirable_weight": 3}),
    (
        FACTORY | {"lora_target": "a,b", "quantization_bit": 4},
        "lora",
        {"quantize": "4bit", "rank": 8, "targets": ["a", "b"]},
    ),
    (
        AXOLOTL | {"adapter": "lora", "lora_r": 4, "lora_target_modules": r".*\.\d{1,2}\.mlp.*"},
        "lora",
        {"rank": 4, "targets": [r".*\.\d{1,2}\.mlp.*"]},
    ),
    (
        TRL_FILE | {"use_peft": True, "lora_target_parameters": ["mlp.experts.down_proj"]},
        "lora",
        {"rank": 16, "alpha": 32, "experts": True},
    ),
    (FACTORY | {"freeze_vision_tower": False}, "model", {"path": "m", "tune_vision": "all"}),
    (SWIFT | {"freeze_vit": True, "freeze_aligner": False}, "model", {"path": "m", "tune_vision": "projector"}),
    (FACTORY | {"media_dir": "p"}, "data", {"image_root": "p", "max_tokens": 2048, "overlong": "truncate"}),
    (FACTORY | {"adapter_name_or_path": "sft"}, "model", {"path": "sft"}),
    (FACTORY | {"finetuning_type": "full"}, "lora", None),
    (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.2}, "objective", {"name": "orpo", "beta": 0.2}),
    (AXOLOTL | {"trl": {"beta": 0.4}}, "objective", {"name": "dpo", "beta": 0.4}),
    (AXOLOTL | {"evals_per_epoch": 1, "val_set_size": 0.1}, "eval", {"holdout": 0.1, "every": 1.0}),
    (AXOLOTL | {"optimizer": "paged_adamw_8bit"}, "optim", {"name": "adamw8bit", "warmup": 0.03}),
    (SWIFT | {"rlhf_type": "simpo"}, "objective", {"name": "simpo", "beta": 0.1, "gamma": 1, "sft_weight": 1}),
    (SWIFT, "optim", {"lr": 1e-4, "weight_decay": 0.1, "schedule": "cosine", "warmup": 0, "betas": [0.9, 0.95]}),
    (SWIFT, "train", {"batch_size": 16, "epochs": 3}),
    (
        SWIFT | {"dataset": ["HF::o/n:en#50"], "columns": {"q": "query"}},
        "data",
        {"path": "o/n", "subset": "en", "limit": 50, "columns": {"prompt": "q"}, "overlong": "drop", "invalid": "drop"},
    ),
]


@pytest.mark.parametrize(("theirs", "section", "expected"), CASES)
def test_settings_keep_their_meaning(convert, theirs, section, expected):
    ours, left = convert(theirs)
    assert (ours.get(section), left) == (expected, set())


@pytest.mark.parametrize(
    "extra",
    [
        {"lr_scheduler_type": "polynomial"},
        {"optim": "adafactor"},
        {"lora_r": 4},  # without use_peft
        {"discopop_tau": 0.1},
        {"save_total_limit": 0},
        {"logging_steps": 0.1},
        {"truncation_mode": "keep_end"},
        {"report_to": ["comet_ml"]},
        {"deepspeed": "z3.json"},
        {"never_heard_of": 1},
    ],
)
def test_what_does_not_carry_over_is_named(convert, extra):
    assert convert(TRL_FILE | extra)[1] == set(extra)


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        (DISTILL | {"teacher_model_init_kwargs": {"dtype": "float16"}}, {"teacher_model_init_kwargs.dtype"}),
        (DISTILL | {"use_vllm": True, "vllm_mode": "server"}, {"use_vllm", "vllm_mode"}),
        (DISTILL | {"output_dir": "out/gkd"}, {"lmbda"}),
        (SERVED, {"loss_top_k"}),
        (SERVED | {"beta": 0, "loss_add_tail": False}, {"loss_add_tail"}),
        (DISTILL | {"max_completion_length": None}, {"max_completion_length"}),
        (GKD | {"max_length": 99, "truncation_mode": "keep_start"}, {"max_length", "truncation_mode"}),
        (GKD | {"shuffle_dataset": False}, {"shuffle_dataset"}),
        (GKD | {"lmbda": 0.75, "seq_kd": True}, {"lmbda", "seq_kd"}),
        (GKD | {"lmbda": 0, "temperature": 2, "max_new_tokens": 9}, {"temperature", "max_new_tokens"}),
    ],
)
def test_what_distillation_does_not_carry_over_is_named(convert, theirs, expected):
    assert convert(theirs)[1] == expected


def test_shuffle_dataset_turns_shuffling_off_only_where_it_does_in_trl(convert):
    assert convert(GRPO | {"shuffle_dataset": False})[0]["train"]["shuffle"] == "none"
    ours, left = convert(BARE | {"shuffle_dataset": False, "completion_only_loss": True})
    assert ("shuffle" in ours["train"], "shuffle_dataset" in left) == (False, True)


@pytest.mark.parametrize(
    ("share", "asked", "samples"), [(0.5, {}, True), (0.25, {}, False), (0.5, {"on_policy": False}, False)]
)
def test_a_share_of_sampled_answers_becomes_all_or_none(tmp_path, share, asked, samples):
    (file := tmp_path / "theirs.yaml").write_text(yaml.safe_dump(GKD | {"lmbda": share}))
    text = preftune.convert(file, objective=asked)
    assert f"lmbda: There the student writes {share:.0%} of the answers. Here it writes all or none" in text
    ours = yaml.safe_load(text)
    assert (ours["objective"]["on_policy"], "sample" in ours) == (samples, samples)


def test_the_users_own_teacher_replaces_the_files(convert):
    ours, left = convert(SERVED, teacher={"path": "mine"})
    assert (ours["teacher"], left) == ({"path": "mine"}, {"teacher_model_server_url"})


@pytest.mark.parametrize("every_field", [False, True])
@pytest.mark.parametrize(
    ("is_gkd", "own", "loss"),
    [
        (False, {"max_completion_length": 4, "temperature": 2.0}, {"beta": 1, "temperature": 2}),
        (True, {"lmbda": 0.5, "max_new_tokens": 4, "temperature": 2.0}, {"beta": 0.5}),
        (True, {"lmbda": 0, "max_length": 200, "beta": 0.0}, {"beta": 0}),
    ],
    ids=["distillation", "gkd-sampled", "gkd-from-the-file"],
)
def test_a_distillation_config_converts_and_trains(here, is_gkd, own, loss, every_field):
    from trl import DistillationConfig
    from trl.experimental.gkd import GKDConfig

    chats = [{"prompt": f"w{number}", "completion": "w7 w8"} for number in range(4)]
    turns = [[("user", chat["prompt"]), ("assistant", chat["completion"])] for chat in chats]
    messages = [{"messages": [{"role": role, "content": text} for role, text in turn]} for turn in turns]
    tiny.write_rows(here / "chats.jsonl", messages if is_gkd else chats)
    teacher = distilled.teacher_in(here / "teacher")
    theirs = {"teacher_model_name_or_path": "teacher", "output_dir": "run", "learning_rate": 0.01, "bf16": False}
    theirs |= {"max_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1} | own
    if every_field:
        theirs = json.loads((GKDConfig if is_gkd else DistillationConfig)(**theirs, use_cpu=True).to_json_string())
    (here / "trl.yaml").write_text(yaml.safe_dump(theirs | {"model_name_or_path": "m", "dataset_name": "chats.jsonl"}))
    (here / "ours.yaml").write_text(preftune.convert("trl.yaml"))

    samples = own.get("lmbda") != 0
    run = preftune.train("ours.yaml", eval={"holdout": 0, "skills": False}, log={"samples": 1} if samples else {})
    rows = [row for row in samples_of(run) if row["step"] == 1] if samples else list(map(distilled.as_sampled, chats))
    rows = [{key: row[key] for key in ("prompt_ids", "answers")} for row in rows]
    assert sorted((row["prompt_ids"], len(row["answers"])) for row in rows) == [
        (distilled.prompt_ids(chat["prompt"]), 1) for chat in chats
    ]
    start, trained = (
        distilled.distill_loss(distilled.load(student), distilled.load(teacher), rows, **loss).item()
        for student in ("m", "run/model")
    )
    assert run.metrics[0]["loss"] == pytest.approx(start, rel=1e-4)
    assert trained < start


def test_a_distillation_config_can_take_the_files_answers(convert):
    ours, left = convert(DISTILL | {"max_completion_length": 9, "temperature": 2}, objective={"on_policy": False})
    assert ours["objective"] == {"name": "distill", "beta": 1, "on_policy": False, "temperature": 2}
    assert ("sample" in ours, left) == (False, {"max_completion_length"})


def test_a_key_cannot_break_out_of_its_comment(convert):
    assert convert(TRL_FILE | {"a\nout: b\u2028out: c": 1})[0] == convert(TRL_FILE)[0]


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (SWIFT | {"rlhf_type": "grpo"}, "only TRL's configs convert"),
        (AXOLOTL | {"rl": "grpo"}, "only TRL's configs convert"),
        (BARE, "does not say which method"),
        ({"model": "m", "tuner_type": "lora"}, "does not say which method"),
        (BARE | {"num_generations": 8, "beta": 0.1}, "names no reward. Add judge.function"),
        (BARE | {"num_ppo_epochs": 2}, "no PPO"),
        (BARE | {"temperature": 0.7}, "does not say which"),
        (GRPO | {"loss_type": "bnpo"}, "no bnpo loss"),
        (GRPO | {"top_k": 50}, "top_k: preftune has no such setting"),
        (GRPO | {"normalize_advantages": True}, "normalize_advantages: preftune has no such setting"),
        (GRPO | {"beta": 0.1, "use_bias_correction_kl": False}, "another job"),
        (GRPO | {"reward_funcs": ["accuracy"]}, "accuracy is no import path"),
        (GRPO | {"reward_model_name_or_path": "r"}, "cannot be added to functions"),
        (GRPO | {"steps_per_generation": 4}, "each update here takes all"),
        (GRPO | {"per_device_train_batch_size": 4}, "GPUs x 4 / 8"),
        (GRPO | {"chat_template_kwargs": {"enable_thinking": False}}, "in a column of the same name"),
        (SWIFT | {"system": "lost.txt"}, "system: lost.txt cannot be read"),
        (ONLINE_DPO | {"beta": [0.1, 0.2]}, "no beta for each epoch"),
        (SWIFT | {"rlhf_type": "gkd", "teacher_model": "t"}, "only TRL's configs convert"),
        (AXOLOTL | {"kd_trainer": True}, "only TRL's configs convert"),
        (BARE | {"lmbda": 0.5}, "names no teacher. Add teacher.path"),
        (DISTILL | {"teacher_model_name_or_path": {"maths": "a", "code": "b"}}, "one teacher"),
        (DISTILL | {"top_k": 50}, "top_k: preftune has no such setting"),
        (DISTILL | {"teacher_model_init_kwargs": "{"}, "should be a group of arguments"),
        (DISTILL | {"rkl_advantage": True}, "MiniLLM do not convert"),
        (GKD | {"use_uld_loss": True}, "GOLD do not convert"),
        (GKD | {"max_completion_length": 9}, "GKDConfig's lmbda and DistillationConfig's max_completion_length"),
        (GKD | {"lmbda": 2}, "lmbda should be from 0 to 1"),
        (GKD | {"lmbda": 0, "seq_kd": True}, "seq_kd: .*data.path=FILE"),
        (SFT | {"loss_type": "dft"}, "no dft loss"),
        ({"base_model": "m", "process_reward_model": True}, "no process reward model"),
        ({"base_model": "m", "pretraining_dataset": "d"}, "no pre-training"),
        ({"base_model": "m", "datasets": [{"path": "d", "type": "completion"}]}, "of the type completion"),
        (FACTORY | {"finetuning_type": "freeze"}, "no freeze tuning"),
        (FACTORY | {"dataset": "lost"}, "dataset.lost"),
        (mixture(0.5), r"dataset_mixture.0.weight: .*data.path=FILE"),
        (AXOLOTL | {"datasets": [{"path": "o/m", "split": "train[:9]"}]}, "datasets.0.split"),
        (TRL_FILE | {"loss_type": "os:system"}, "preftune has no os:system"),
        (TRL_FILE | {"loss_type": "ipo", "cpo_alpha": 1}, "CPO's ipo loss has no equivalent"),
        (TRL_FILE | {"gradient_accumulation_steps": "auto"}, "gradient_accumulation_steps should be a number"),
        (TRL_FILE | {"beta": -1}, "beta: should be greater than 0"),
        ({"model": {"path": "m"}}, "only preftune's own keys"),
        ({"colour": "red"}, "is not a config of TRL"),
        ({"base_model": "m", "learning_rate": 1e-5}, "is not a config of TRL"),
        ({"model": "m", "data": "d", "iters": 9, "learning_rate": 1e-5}, "has iters, as those of MLX-LM"),
        ({"base_model": "m", "task": "llm-dpo", "params": {"lr": 1e-5}}, "of AutoTrain"),
        ({"model": "m", "micro_batch_size": 1, "cutoff_len": 99}, "of LLaMA-Factory v1"),
        (SWIFT | {"micro_batch_size": 1, "global_batch_size": 4}, "of Megatron-SWIFT"),
        ({"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2}}, "of accelerate's launcher"),
        (BARE | {"stage": "dpo"}, r"LLaMA-Factory's \(stage.*TRL's \(dataset_name"),
    ],
)
def test_what_cannot_convert_is_refused(convert, theirs, message):
    with pytest.raises(preftune.InputError, match=f"theirs.yaml.*{message}"):
        convert(theirs)


VALUES = st.sampled_from([0, -1, 0.5, 3, 1e400, True, False, "auto", "lora", "simpo", "a,b", ["sft"], [1], {"a": 1}])


BASES = [TRL_FILE, GRPO, ONLINE_DPO, DISTILL, GKD, SERVED, FACTORY, AXOLOTL, SWIFT]
KEYS = sorted({*OURS, *GKD, *SERVED, "teacher_model_init_kwargs", "seq_kd", "loss_top_k", "temperature"})


def test_any_values_give_a_valid_config_or_a_clear_error(convert):
    converted, refusals = [], []

    @settings(max_examples=200)
    @given(st.sampled_from(BASES), st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=4))
    def attempt(base, extra):
        try:
            converted.append(Config.model_validate(convert(base | extra)[0]))
        except preftune.InputError as error:
            refusals.append(str(error))

    attempt()
    assert [message for message in refusals if "theirs.yaml" not in message] == []
    assert min(len(converted), len(refusals)) >= 20


@pytest.mark.parametrize(
    ("setting", "hint"),
    [
        ("gradient_checkpointing=true", "Here that is model.recompute."),
        ("train.learning_rate=1", "Here that is optim.lr."),
        ("lora.r=8", "Here that is lora.rank."),
        ("lora_dropout=0.1", "Here that is lora.dropout."),
        ("optim=adamw_torch", "Here that is optim.name."),
        ("gradient_accumulation_steps=2", "train.batch_size is the whole batch"),
        ("eval.dataset=a", "Did you mean data?"),
        ("optim.beta=0.9", "Did you mean betas?"),
    ],
)
def test_another_trainers_key_names_ours(setting, hint):
    with pytest.raises(preftune.InputError) as error:
        load_config(overrides=[setting])
    assert hint in str(error.value)


def test_another_trainers_file_leads_to_convert(command, here):
    (here / "a.yaml").write_text(yaml.safe_dump(AXOLOTL))
    status, _, error = command("train", "a.yaml")
    assert status == 2
    assert "`preftune convert a.yaml`" in error


def test_every_hint_names_a_key_that_exists():
    assert not OURS.keys() & REASONS.keys()
    parameters = {"name"}.union(*(term.model_fields for term in BUILTINS.values()))
    for key in set(OURS.values()):
        section = Config
        for part in [] if key.removeprefix("objective.") in parameters else key.split("."):
            assert part in section.model_fields, key
            section = next(sections_in(section.model_fields[part].annotation), None)


def test_the_defaults_are_those_of_the_installed_trl():
    import trl
    from trl.experimental.gkd import GKDConfig
    from trl.experimental.online_dpo import OnlineDPOConfig
    from trl.experimental.server_distillation import ServerDistillationConfig

    fields = {field.name: field.default for c in (trl.DPOConfig, trl.ModelConfig) for field in dataclasses.fields(c)}
    assert {key: fields[key] for key in TRL.defaults} == TRL.defaults
    assert {"sft": trl.SFTConfig.learning_rate, "reward_model": trl.RewardConfig.learning_rate} == TRL_RATES
    for method, config in (("grpo", trl.GRPOConfig), ("rloo", trl.RLOOConfig), ("online_dpo", OnlineDPOConfig)):
        assert {key: getattr(config, key) for key in TRL_ONLINE[method]} == TRL_ONLINE[method]
    configs = {"distillation": trl.DistillationConfig, "server": ServerDistillationConfig, "gkd": GKDConfig}
    for method, defaults in TRL_DISTILLATION.items():
        assert {key: getattr(configs[method], key) for key in defaults} == defaults
