import json

import numpy as np
import pytest
import tiny
import transformers
from own_model import OwnConfig, OwnModel

import preftune
from preftune.commands.plan import plan_lines
from preftune.planning.hardware import Hardware, named_gpu
from preftune.run import fitting

LLAMA = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8, "dtype": "bfloat16"}
SHAPES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Configs with no weights beside them, and chats of about 700 tokens."""
    folder, rng = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        transformers.LlamaConfig(max_position_embeddings=8192, **LLAMA, **shape).save_pretrained(folder / name)
        tiny.tokenizer().save_pretrained(folder / name)

    def text(mean):
        return " ".join(rng.choice(tiny.WORDS, rng.integers(mean // 2, 3 * mean // 2)))

    tiny.write_rows(
        folder / "chat.jsonl", [{"prompt": text(150), "chosen": text(280), "rejected": text(280)} for _ in range(128)]
    )
    return folder


@pytest.fixture
def plan(command, folder):
    def run(shape, *arguments):
        status, out, error = command(
            "plan", "--model", folder / shape, "--data", folder / "chat.jsonl", "--json", *arguments
        )
        assert status == 0, error
        return json.loads(out)

    return run


def test_8b_fits_an_80_gb_card_only_when_lean(plan):
    usual = plan("8B", "--gpu", "H100")
    assert (usual["fits"], usual["settings"]) == (False, ["model.weights=bf16", "optim.name=adamw8bit"])
    assert plan("8B", "--gpu", "H100", "model.weights=fp32")["memory_bytes"] > 16 * 8.03e9
    for settings in (usual["settings"], ["optim.name=adamw8bit"]):
        lean = plan("8B", "--gpu", "H100", *settings)
        assert (lean["fits"], lean["settings"], lean["decided"]["model.weights"]) == (True, [], "bf16")
        assert 8 * 8.03e9 < lean["memory_bytes"] < 75e9
    sharded = plan("8B", "--gpu", "H100", "--gpus", "8")
    assert (sharded["fits"], sharded["decided"]["model.weights"]) == (True, "fp32")


def test_a_long_system_prompt_is_held_beside_a_pack_and_its_cost_is_named_where_it_is_repeated(command, folder):
    rows = [json.loads(line) for line in (folder / "chat.jsonl").read_text().splitlines()]
    system = " ".join(np.random.default_rng(1).choice(tiny.WORDS, 6000))
    data = tiny.write_rows(folder / "policy.jsonl", [row | {"prompt": f"{system} {row['prompt']}"} for row in rows])

    def plan(*settings):
        usual = "--gpu", "H100", "lora.rank=16", "train.batch_size=32", "train.pack_tokens=8192", "data.max_tokens=8192"
        status, out, error = command("plan", "--model", folder / "1B", "--data", data, "--json", *usual, *settings)
        assert status == 0, error
        return json.loads(out)

    one, two, staged = plan(), plan("--gpus", "2"), plan("--gpus", "2", "parallel.pipeline=2")
    prefix, distinct = one["sharing"]["prefix"], one["sharing"]["distinct"]
    assert 6000 <= prefix < 6010
    assert (one["sharing"]["computed"], two["sharing"]["computed"]) == (
        distinct,
        pytest.approx(distinct + prefix, abs=9),
    )
    assert f"prefix of {prefix:,} tokens is computed once." in "\n".join(plan_lines(one))
    assert staged["sharing"]["computed"] > 2.5 * distinct
    assert "again, because the model is split as parallel.pipeline=2" in "\n".join(plan_lines(staged))
    without = plan(
        "model.share_prefixes=false", "model.recompute=false", "model.compile=false", "train.pack_tokens=16384"
    )
    held = plan("model.recompute=false", "model.compile=false")
    assert held["memory_parts"]["activations"] > 0.85 * without["memory_parts"]["activations"]


def test_8b_fits_a_12_gb_card_only_when_quantised(plan):
    lora = plan("8B", "--gpu-memory", "12GB", "lora.rank=16")
    assert (lora["fits"], lora["settings"], lora["seconds"]) == (False, ["lora.quantize=4bit"], None)
    assert plan("8B", "--gpu-memory", "12GB", "lora.rank=16", "lora.quantize=4bit")["fits"]


@pytest.mark.parametrize(
    "arguments",
    [
        "8B --gpu 4090",
        "8B --gpu T4 --gpus 2",
        "8B --gpu-memory 12GB data.path=long.jsonl",
        "1B --gpu A100-40GB model.recompute=false train.pack_tokens=32768",
    ],
)
def test_the_settings_that_it_names_do_fit(plan, folder, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    long = json.dumps({"prompt": "w1 " * 8000, "chosen": "good", "rejected": "bad"})
    (tmp_path / "long.jsonl").write_text(f"{(folder / 'chat.jsonl').read_text()}{long}\n")
    arguments += " eval.holdout=0"
    first = plan(*arguments.split())
    assert (first["fits"], bool(first["settings"])) == (False, True)
    assert plan(*arguments.split(), *first["settings"])["fits"]


def test_where_nothing_helps_it_says_so(command, folder):
    status, out, _ = command("plan", "--model", folder / "8B", "--data", folder / "chat.jsonl", "--gpu-memory", "4")
    assert (status, out.splitlines()[0]) == (0, "It does not fit on GPU (4.0 GB).")
    assert "No setting makes it fit" in out


@pytest.mark.parametrize(("compiled", "measured"), [("false", 56.7e9), ("true", 44.6e9)])
def test_the_estimate_is_near_the_peaks_measured_on_an_h100(plan, compiled, measured):
    settings = f"model.compile={compiled}", "model.recompute=false", "train.pack_tokens=16384", "train.batch_size=64"
    assert plan("1B", "--gpu", "H100", *settings)["memory_bytes"] == pytest.approx(measured, rel=0.15)


def test_a_tied_embedding_counts_once(plan):
    assert plan("1B", "--gpu", "H100")["memory_parts"]["gradients"] == 4 * 1_235_814_400


def test_auto_compiles_long_runs_and_recomputes_on_small_cards(plan):
    short, long = (plan("1B", "--gpu", "H100", f"train.epochs={epochs}") for epochs in (1, 1000))
    assert [one["decided"]["model.compile"] for one in (short, long)] == [False, True]
    assert (short["steps"], long["steps"], long["tokens"]) == (4, 4000, pytest.approx(1000 * short["tokens"], rel=1e-3))
    assert 0 < short["seconds"][0] < short["seconds"][1] < long["seconds"][0] < long["seconds"][1]
    small = plan("8B", "--gpu", "4090", "lora.rank=16")
    assert [one["decided"]["model.recompute"] for one in (short, small)] == [False, True]


def test_tokens_count_each_prompt_once(tiny_model):
    rows = [{"prompt": "w1 w2 w3", "chosen": f" w{n} w5", "rejected": f" w{n + 1}"} for n in (10, 20)]
    settings = {"data": {"path": rows, "template": "none"}, "gpu_memory": 24}
    assert preftune.plan(model=tiny_model, **settings)["tokens"] == 3 + 2 * (2 + 1)
    assert preftune.plan(model={"path": tiny_model, "share_prefixes": False}, **settings)["tokens"] == 2 * (5 + 4)


@pytest.mark.parametrize(
    ("name", "known", "gigabytes"),
    [
        ("h100", "H100", 80),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB", 40),
        ("rtx4090", "RTX-4090", 24),
        ("A10G", "A10G", 24),
        ("L40S", "L40S", 48),
    ],
)
def test_gpus_by_the_names_that_people_use(name, known, gigabytes):
    hardware = named_gpu(name, None, 1)
    assert (hardware.name, hardware.memory) == (known, gigabytes * 1e9)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--gpu H10", "Did you mean H100"),
        ("--gpu-memory lots", "24GB"),
        ("--gpus 2", "needs --gpu"),
        ("--gpu L4 --gpus 0", "from 1 up"),
    ],
)
def test_wrong_hardware_is_named(command, folder, arguments, said):
    status, _, error = command("plan", "--model", folder / "1B", "--data", folder / "chat.jsonl", *arguments.split())
    assert (status, said in error) == (2, True), error


def test_train_stops_before_it_looks_for_weights(command, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "local_hardware", lambda device: Hardware("cuda", 80e9, "H100", has_bf16=True))
    status, _, error = command(
        "train", "--model", folder / "8B", "--data", folder / "chat.jsonl", "--out", tmp_path / "run"
    )
    assert (status, (tmp_path / "run").exists()) == (2, False)
    assert error.endswith("It would fit with: model.weights=bf16 optim.name=adamw8bit\n")


def test_a_finished_run_or_a_class_without_blocks_is_not_refused(train, monkeypatch):
    train()
    monkeypatch.setattr(fitting, "local_hardware", lambda device: Hardware("cuda", 1e3, "card"))
    assert train(resume=True).status == "finished"
    settings = {
        "data": tiny.pairs(4),
        "tokenizer": tiny.tokenizer(),
        "train": {"epochs": 1e9},
        "gpu_memory": "0.000001",
    }
    decided = preftune.plan(model=OwnModel(OwnConfig()), **settings)["decided"]
    assert (decided["model.compile"], decided["model.recompute"]) == (False, False)


def test_train_takes_the_settings_that_were_planned(train, tiny_model, monkeypatch, caplog):
    """A GPU with too little memory for fp32 weights, whose work the CPU does."""

    def planned(gigabytes):
        return preftune.plan(model=tiny_model, data=tiny.pairs(10), train={"batch_size": 4}, gpu_memory=gigabytes)

    tight = planned("0.000001")["memory_bytes"] / 0.9
    monkeypatch.setattr(fitting, "local_hardware", lambda device: Hardware("cuda", tight, "card", 1, 1e12, True))
    record = json.loads((train().path / "run.json").read_text())
    assert (record["weights"], record["recompute"], record["compiled"]) == ("bf16", True, False)
    assert record["planned_memory"] < tight
    assert "held in bf16" in caplog.text


def test_a_model_that_fits_is_replicated_unless_the_user_or_the_optimiser_says_otherwise(plan):
    def layout(*arguments):
        decided = plan(*arguments, "--gpu", "H100", "--gpus", "8")["decided"]
        return {key: value for key, value in decided.items() if key.startswith("parallel")}

    assert layout("8B", "lora.rank=16") == {"parallel.replicate": 8}
    assert layout("8B") == layout("1B", "optim.name=adamw8bit") == {"parallel.shard": 8}
    assert layout("1B", "parallel.shard=8") == {}


@pytest.fixture
def online_plan(folder):
    """Prompts that share 3,000 tokens of instructions, and 8B with LoRA."""
    rng = np.random.default_rng(0)
    system = " ".join(rng.choice(tiny.WORDS, 3000))
    rows = [{"prompt": f"{system} {' '.join(rng.choice(tiny.WORDS, 20))}"} for _ in range(64)]

    def run(prompts, count, gpus=1, tokens=1000, **sample):
        settings = {"model": str(folder / "8B"), "data": rows, "lora": {"rank": 16}, "eval": {"holdout": 0}}
        settings |= {"train": {"batch_size": prompts, "max_steps": 100}, "judge": lambda prompt, answer: 0}
        return preftune.plan(**settings, sample={"count": count, "max_tokens": tokens} | sample, gpu="H100", gpus=gpus)

    return run


def test_a_plan_counts_the_cache_and_the_waves_of_decoding(online_plan):
    small, large = online_plan(8, 8), online_plan(64, 16)
    token_bytes = 2 * 32 * 1024 * 2  # keys and values, in each layer, in bf16
    assert (small["sampling"]["rows"], small["sampling"]["waves"], small["idle"]) == (64, 1, None)
    assert small["sampling"]["cache_bytes"] == pytest.approx((3000 + 8 * 20 + 64 * 1000) * token_bytes, rel=0.01)
    assert (large["sampling"]["rows"], large["sampling"]["waves"]) == (256, 4)
    assert large["sampling"]["cache_bytes"] + 16e9 <= large["memory_bytes"] <= large["device"]["usable_bytes"]
    assert "256 at a time, in 4 waves, with a cache of 34.0 GB" in next(
        line for line in plan_lines(large) if line.startswith("Sampling")
    )


def test_vllm_needs_memory_for_its_own_weights_on_a_shared_gpu(online_plan):
    shared, apart = (online_plan(16, 16, tokens=4000, engine="vllm", vllm={"devices": own}) for own in ([], [1]))
    assert shared["sampling"]["engine"] == "vllm"
    assert apart["sampling"]["cache_bytes"] - shared["sampling"]["cache_bytes"] == pytest.approx(18.7e9, rel=0.05)
    assert ("vllm" in shared["memory_parts"], "vllm" in apart["memory_parts"]) == (True, False)


def test_a_plan_says_when_a_batch_leaves_gpus_idle(online_plan, plan):
    assert "leave 4 of the GPUs idle" in online_plan(1, 4, gpus=8)["idle"]
    assert "only 8 answers at a time. Set train.batch_size=32" in online_plan(8, 8, gpus=8)["idle"]
    assert online_plan(32, 8, gpus=8)["idle"] is None
    assert "leaves 6 of the GPUs idle" in plan("1B", "--gpu", "H100", "--gpus", "8", "train.batch_size=2")["idle"]
