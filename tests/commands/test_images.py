import json

import peft
import pytest
import tiny
import torch
import transformers
import vision_models
from online import samples_of
from runs import column
from safetensors.torch import load_file

import preftune
from preftune import InputError

ROWS = [row | {"images": [f"{number}.png"]} for number, row in enumerate(tiny.pairs(8))] + tiny.pairs(2, seed=1)
SPLIT = {"processor": {"do_image_splitting": False}}


@pytest.fixture
def shown(tmp_path, train):
    """`train` on a tiny Idefics3 and rows with images."""
    for number in range(8):
        vision_models.image(number).save(tmp_path / f"{number}.png")
    common = {
        "model": vision_models.saved_model(tmp_path / "m", "idefics3"),
        "data": tiny.write_rows(tmp_path / "rows.jsonl", ROWS),
    }
    return lambda name="run", **settings: train(name, **common | settings)


@pytest.mark.parametrize(("rank", "tuned"), [(None, "none"), (None, "projector"), (4, "none"), (4, "all")])
def test_the_result_loads_with_its_processor_and_gives_the_trained_scores(shown, tmp_path, rank, tuned):
    data, model = {"path": tmp_path / "rows.jsonl"} | SPLIT, {"path": tmp_path / "m", "tune_vision": tuned}
    run = shown(model=model, data=data, lora={"rank": rank}, eval={"data": str(data["path"]), "samples": 2})
    assert json.loads((run.path / "run.json").read_text())["scoring_path"] == "shared"
    weights = load_file(next(run.model_path.glob("*.safetensors")))
    start = load_file(tmp_path / "m/model.safetensors")
    changed = [name for name, weight in weights.items() if not torch.equal(weight, start.get(name, 0 * weight))]
    assert {part for part in ("connector", "vision_model") for name in changed if part in name} == (
        {"none": set(), "projector": {"connector"}, "all": {"connector", "vision_model"}}[tuned]
    )
    for folder in (run.model_path, preftune.export(run.path, out=tmp_path / "out", merge=bool(rank))):
        loaded = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        processor = transformers.AutoProcessor.from_pretrained(folder)
        rows = [row | {"images": [vision_models.image(n)] * (n < 8)} for n, row in enumerate(ROWS)]
        with torch.no_grad():
            logps = [float(vision_models.plain_logp(loaded, processor, row, row["chosen"])) for row in rows]
        assert sum(logps) / len(logps) == pytest.approx(
            tiny.read_metrics(run.path, "val")[-1]["logps/chosen"], abs=1e-3
        )
    result = json.loads((run.path / "evaluation.json").read_text())["result"]
    assert 'src="data:image/jpeg;base64,' in (run.path / "report.html").read_text()
    assert preftune.evaluate(run.path)["rewards/margins"] == pytest.approx(result["rewards/margins"], abs=1e-4)


def test_an_adapter_trains_a_projector_that_has_no_linear_layer(shown, tmp_path):
    path = vision_models.saved_model(tmp_path / "gemma", "gemma3")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(path)
    run = shown(model={"path": path, "tune_vision": "projector"}, tokenizer=tokenizer, lora={"rank": 2})
    base = transformers.AutoModelForImageTextToText.from_pretrained(path)
    before = base.model.multi_modal_projector.mm_input_projection_weight.clone()
    merged = peft.PeftModel.from_pretrained(base, run.model_path).merge_and_unload()
    assert not torch.equal(merged.model.multi_modal_projector.mm_input_projection_weight, before)


@pytest.mark.parametrize("objective", ["kto", "plackett_luce", "sft"])
def test_other_objectives_give_the_same_losses_with_and_without_sharing(shown, tmp_path, objective):
    runs = [
        shown(
            str(share),
            model={"path": tmp_path / "m", "share_prefixes": share},
            objective=objective,
            reference={"cache": False},
        )
        for share in (True, False)
    ]
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in runs[0].metrics] == pytest.approx(
            [line[name] for line in runs[1].metrics], rel=1e-3
        )


def test_a_run_resumes_unless_an_image_has_changed(shown, tmp_path):
    steady = {"optim": {"schedule": "constant", "warmup": 0}}
    whole = shown("whole", **steady)
    shown(**steady, train={"max_steps": 1})
    vision_models.image(99).save(tmp_path / "3.png")
    with pytest.raises(InputError, match=r"the training examples.*changed"):
        shown(**steady, resume=True)
    vision_models.image(3).save(tmp_path / "3.png")
    assert [line["loss"] for line in shown(**steady, resume=True).metrics] == [line["loss"] for line in whole.metrics]


def test_scored_and_sampled_rows_keep_their_images_and_train(shown, tmp_path):
    given = {"model": tmp_path / "m", "data": tmp_path / "rows.jsonl"}
    scored = preftune.score(**given, out=tmp_path / "elsewhere/scored.jsonl")
    losses = [
        [line["loss"] for line in run.metrics]
        for run in (shown("a"), shown("b", data=scored, reference={"mode": "data"}))
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    sampled = preftune.sample(
        **given,
        out=tmp_path / "elsewhere/sampled.jsonl",
        judge=lambda prompt, answer: len(answer),
        sample={"max_tokens": 96, "count": 8},
    )
    rows = [json.loads(line) for line in sampled.read_text().splitlines()]
    named = [(str(row["prompt"]), *row["images"]) for row in rows if "images" in row]
    assert named
    for prompt, path in named:
        assert ROWS[int(path.removeprefix(f"{tmp_path}/").removesuffix(".png"))]["prompt"] in prompt
    assert shown("c", data=sampled).status == "finished"


def test_a_loaded_model_takes_its_processor_as_the_tokenizer(shown, tmp_path):
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "m", do_image_splitting=False)
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "m")
    run = shown(model=loaded, tokenizer=processor, train={"shuffle": "none"})
    expected = shown("b", data={"path": tmp_path / "rows.jsonl"} | SPLIT, train={"shuffle": "none"})
    assert not transformers.AutoProcessor.from_pretrained(run.model_path).image_processor.do_image_splitting
    assert run.metrics[-1]["loss"] == pytest.approx(expected.metrics[-1]["loss"], abs=1e-5)


def test_what_cannot_work_is_refused(shown, tmp_path, tiny_model):
    with pytest.raises(InputError, match="the data has no images"):
        shown(model={"path": tmp_path / "m", "tune_vision": "all"}, data=tiny.pairs(4))
    with pytest.raises(InputError, match=r"Images go with parallel.shard"):
        preftune.plan(model=tmp_path / "m", data=tmp_path / "rows.jsonl", parallel={"tensor": 2}, gpu="H100", gpus=2)


def test_rounds_train_on_the_images_as_they_were_sampled(shown, tmp_path):
    given = {"model": tmp_path / "m", "data": {"path": tmp_path / "rows.jsonl"} | SPLIT, "out": tmp_path / "r"}
    settings = {"rounds": {"count": 2}, "eval": {"holdout": 0.2}, "sample": {"max_tokens": 96, "count": 8}}
    record = preftune.rounds(**given, **settings, judge=lambda prompt, answer: len(answer))
    assert (record["status"], len(record["rounds"])) == ("finished", 3)
    assert not transformers.AutoProcessor.from_pretrained(record["model"]).image_processor.do_image_splitting
    with pytest.raises(InputError, match="The prompts have images"):
        preftune.antislop(**given | {"out": tmp_path / "a"})


@pytest.mark.parametrize("trained", [ROWS[:4], tiny.pairs(4, seed=1)], ids=["pictures", "text"])
def test_every_round_takes_the_processor_that_was_passed(shown, tmp_path, trained):
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "m")
    processor.image_processor.do_image_splitting = False  # as an argument above, the tokenizer would carry it too
    rows, held_out = (tiny.write_rows(tmp_path / f"{n}.jsonl", part) for n, part in enumerate((trained, ROWS[6:8])))
    given = {"data": rows, "eval": {"data": str(held_out)}, "judge": lambda prompt, answer: len(answer)}
    given |= {"tokenizer": processor, "rounds": {"count": 2}, "sample": {"max_tokens": 64, "count": 8}}
    passed = preftune.rounds(**given, model=tmp_path / "m", out=tmp_path / "a")
    processor.save_pretrained(tmp_path / "m")  # a round that falls back on the model's own now gets the same
    preftune.rounds(**given, model=tmp_path / "m", out=tmp_path / "b")
    assert len(passed["rounds"]) == 3
    norms = [[line["grad_norm"] for line in tiny.read_metrics(tmp_path / out / "round-2", "train")] for out in "ab"]
    assert norms[0]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    if "images" in trained[0]:
        assert not transformers.AutoProcessor.from_pretrained(tmp_path / "a/model").image_processor.do_image_splitting


def test_a_policy_gradient_on_images_is_the_plain_computation(shown, tmp_path):
    settings = {"sample": {"count": 3, "max_tokens": 4}, "train": {"batch_size": 2, "max_steps": 1, "shuffle": "none"}}
    rows = [{"prompt": row["prompt"], "images": [str(tmp_path / f"{n}.png")]} for n, row in enumerate(ROWS[:2])]
    run = shown(data={"path": rows} | SPLIT, judge=lambda prompt, answer: len(answer), eval={"holdout": 0}, **settings)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "m")
    processor, losses = transformers.AutoProcessor.from_pretrained(run.model_path), []
    for number, row in enumerate(samples_of(run)):
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": rows[number]["prompt"]}]}]
        text = processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        inputs = processor(text=text, images=[vision_models.image(number)], return_tensors="pt")
        rewards = torch.tensor([answer["reward"] for answer in row["answers"]])
        for answer, advantage in zip(row["answers"], (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            ids = torch.cat([inputs["input_ids"], (own := torch.tensor([answer["token_ids"]]))], 1)
            logits = model(ids, pixel_values=inputs["pixel_values"]).logits[:, -own.shape[1] - 1 : -1]
            losses.append(-advantage * logits.log_softmax(2).gather(2, own[..., None]).flatten())
    torch.cat(losses).mean().backward()
    trained = [weight.grad for name, weight in model.named_parameters() if "text_model" in name or "lm_head" in name]
    assert column(run, "grad_norm") == pytest.approx([float(torch.nn.utils.get_total_norm(trained))], rel=1e-3)
