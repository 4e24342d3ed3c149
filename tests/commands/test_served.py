"""Judging what is served, and GGUF. The tests of llama.cpp itself skip where it is not installed."""

import json
import re
import urllib.request

import pytest
import servers
import tiny
import torch
from evaluation import cases
from transformers import AutoTokenizer

import preftune
from preftune.exporting.rescoring import wider_type_advice
from preftune.gguf.modelfile import go_template, modelfile
from preftune.gguf.programs import Converter, find_server, serving

UNSEEN = tiny.pairs(24, seed=7)


def test_eval_answers_every_prompt_at_the_temperature_that_it_is_given(tune):
    run = tune(tiny.pairs(60), eval={"samples": 2})
    answers = []
    for temperature in (0, 1):
        seen = set()
        judge = lambda prompt, answer, seen=seen: seen.add(answer) or 0.0  # noqa: E731
        assert preftune.evaluate(run, data=UNSEEN, judge=judge, eval={"temperature": temperature})["samples"] == 24
        answers.append(len(seen))
    assert answers[0] < answers[1]


def test_a_server_for_each_side_gives_the_figures_of_the_folders(healthy, speaker, command, tmp_path):
    data = tiny.write_rows(tmp_path / "unseen.jsonl", UNSEEN)
    local = preftune.evaluate(healthy, model=healthy.model_path, data=data, eval={"samples": 0})
    with servers.TinyVllm(speaker) as start, servers.TinyVllm(healthy.model_path) as tuned:
        sides = "--model", tuned.url, "--reference", start.url, "--data", data, "--json"
        status, printed, said = command("eval", healthy.path, *sides, "eval.temperature=0.5")
        assert status == 0, said
        assert {body["temperature"] for _, body in tuned.posts if "temperature" in body} == {0.5}
        assert "both sides must be served" in command("eval", healthy.path, "--model", tuned.url)[2]
        assert "model.tokenizer" in command("eval", *sides)[2]
        assert command("eval", *sides, f"model.tokenizer={speaker}", "eval.samples=0")[0] == 0
    result = json.loads(printed)
    assert (result["verdict"], result["samples"]) == ("better", 24)
    assert result["rewards/margins"] == pytest.approx(local["rewards/margins"], rel=1e-3)


def test_without_llama_cpp_nothing_is_begun(healthy, command, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFTUNE_LLAMA_CPP", str(tmp_path))
    status, _, said = command("export", healthy.path, "--out", tmp_path / "out", "--dtype", "q8_0")
    assert (status, "conda install" in said, list(tmp_path.iterdir())) == (2, True, [])


def rendered(template, system, turns):
    """As Go would, for the few actions that are written."""
    either = r"{{ if .System }}(.*?){{ else }}(.*?){{ end }}"
    parts = r'(.*){{ range .*?"user" }}(.*){{ else if eq .Role "assistant" }}(.*){{ end }}{{ end }}'
    opening, *bodies = re.fullmatch(parts, template, re.S).groups()
    text = re.sub(either, lambda found: found[1 if system else 2], opening, flags=re.S).replace("{{ .System }}", system)
    for place, turn in enumerate(turns):
        branch = r"\1" if place == len(turns) - 1 else r"\2"
        body = re.sub(r"{{ if eq \(len .*? 1 }}(.*?){{ else }}(.*?){{ end }}", branch, bodies[place % 2], flags=re.S)
        text += body.replace("{{ .Content }}", turn)
    return re.sub(r'{{ "([^"]*)" }}', lambda found: found[1].encode().decode("unicode_escape"), text)


@pytest.mark.parametrize("system", ["", "Be brief."])
def test_the_modelfile_has_the_template_of_training_as_text(system):
    tokenizer, hostile = tiny.tokenizer(), '"""\nFROM other {{ .Prompt }} \\'
    default = "{% if messages[0].role != 'system' %}{% raw %}" + hostile + "{% endraw %}{% endif %}"
    tokenizer.chat_template = default + tiny.TEMPLATE
    turns = ["Hi", "Hello", "Bye"]
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant", "user"], turns, strict=True)]
    chat = [{"role": "system", "content": system}] * bool(system) + chat
    expected = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert rendered(go_template(tokenizer), system, turns) == expected
    assert rendered(go_template(tokenizer), system, turns[:2]) == expected[: expected.index("Hello") + len("Hello")]
    written = modelfile("m.gguf", tokenizer, [tokenizer.eos_token_id])
    assert (written.count('"""'), written.count("\nFROM"), written.splitlines()[-1]) == (2, 0, 'PARAMETER stop "</s>"')


@pytest.fixture
def llama_cpp():
    try:
        Converter.find(), find_server()
    except preftune.InputError as error:
        pytest.skip(str(error))


def test_a_gguf_keeps_the_gain_the_template_and_the_stop(llama_cpp, tmp_path, command):
    try:
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")  # one that the converter knows
    except OSError:
        pytest.skip("the tokenizer cannot be downloaded")
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": True}
    tiny.model(**sizes, **ids).to(torch.bfloat16).save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    rows = [{"prompt": row["prompt"][:12], "chosen": "yes", "rejected": "no"} for row in tiny.pairs(80)]
    rows[0]["rejected"] = "no é̃"  # some of its tokens are parts of a character
    settings = {"eval": {"samples": 0, "holdout": 0.3, "skills": False}, "lora": {"rank": 4}, "optim": {"lr": 1e-2}}
    run = cases.tune(str(tmp_path / "start"), {"path": rows, "template": template}, tmp_path / "run", **settings)
    assert "no type q9_9" in command("export", run.path, "--out", tmp_path / "out", "--dtype", "q9_9")[2]

    out = preftune.export(run, out=tmp_path / "out", dtype="q8_0", data=rows[:6])
    assert {path.name for path in out.iterdir()} == {"model-q8_0.gguf", "Modelfile", "rescoring.json", "README.md"}
    assert json.loads((out / "rescoring.json").read_text())["gain_left"] == pytest.approx(1, abs=0.05)
    assert 'PARAMETER stop "<|endoftext|>"' in (out / "Modelfile").read_text()
    with serving(out / "model-q8_0.gguf", 256, 1) as address:
        chat = json.dumps({"messages": [{"role": "user", "content": "Hi"}]}).encode()
        with urllib.request.urlopen(address.removesuffix("/v1") + "/apply-template", chat) as reply:
            assert json.load(reply)["prompt"] == "user: Hi<|endoftext|>assistant:"
    served = preftune.evaluate(run, model=out, data=rows[:6], eval={"sample_tokens": 4, "temperature": 0})
    local = preftune.evaluate(run, model=run.model_path, data=rows[:6], eval={"samples": 0})
    assert served["rewards/margins"] == pytest.approx(local["rewards/margins"], rel=0.05)
    assert served["samples/longest"] == 4


@pytest.mark.parametrize(("kind", "advised"), [("q4_k_m", "q8_0 or"), ("q8_0", "gguf-bf16."), ("bf16", "gguf-f32.")])
def test_only_wider_types_are_advised(kind, advised):
    assert f"such as {advised}" in wider_type_advice(kind)
