"""The public Trainer: against the plain computation, against `train`, and used wrongly."""

import re
import runpy
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from distilled import CHATS, as_sampled, assert_moved, distill_loss, dpo_loss, load, sft_loss, sgd, teacher_in
from online import PROMPTS, graded
from runs import SGD, assert_same_weights, update, weights_in

import preftune
from preftune import InputError, RunError, Trainer
from preftune.scoring.scorer import Scorer

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo_loop.py"
PAIRS, TEXTS = tiny.pairs(6), [row["prompt"] for row in PROMPTS[:3]]
PLAIN = {key: SGD[key] for key in ("name", "lr", "clip")}


def curved(rollout, logps):
    """Not linear, and another factor for each token and rollout, so that no error can cancel."""
    return torch.nn.functional.softplus(len(rollout.text) / 100 * (logps * torch.linspace(-1, 2, len(logps))).sum())


def mixed_steps(trainer, steps=2):
    """Each step adds a loss of its own and two objectives. Returns its rollouts' ids and texts, and its metrics."""
    found = []
    for _ in range(steps):
        rollouts = [rollout for group in trainer.sample(TEXTS, count=3, max_tokens=10) for rollout in group]
        line = {"own": trainer.forward_backward(rollouts[::-1], loss=curved)["loss"]}
        line["sft"] = trainer.forward_backward(CHATS, objective="sft", weight=0.1)["loss"]
        line["dpo"] = trainer.forward_backward(PAIRS, objective="dpo", weight=2)["loss"]
        line["grad_norm"] = trainer.optim_step()["grad_norm"]
        found.append(([(one.prompt_ids, one.token_ids, one.text) for one in rollouts], line))
    return found


def assert_plain(found, speaker, saved):
    def losses(model, start, step):
        own = sum(
            curved(preftune.Rollout(None, prompt, text, True, tokens), tiny.plain_token_logps(model, prompt, tokens))
            for prompt, tokens, text in found[step - 1][0]
        )
        return {"own": (1, own), "sft": (0.1, sft_loss(model, CHATS)), "dpo": (2, dpo_loss(model, start, PAIRS))}

    lines, moves = sgd(speaker, len(found), losses)
    assert [line for _, line in found] == [pytest.approx(line, rel=5e-4) for line in lines]
    assert_moved(saved, speaker, moves)


@pytest.mark.parametrize("pack_tokens", [1, 30, 4096])
def test_its_losses_add_up_as_the_plain_ones_do(speaker, tmp_path, pack_tokens):
    with Trainer(model=speaker, optim=PLAIN, train={"pack_tokens": pack_tokens}) as trainer:
        assert_plain(mixed_steps(trainer), speaker, trainer.save(tmp_path / "tuned"))


@pytest.mark.parametrize("lora", [{}, {"rank": 4}], ids=["full", "lora"])
def test_the_example_reaches_the_weights_of_train(speaker, tmp_path, lora):
    assert len(EXAMPLE.read_text().splitlines()) < 80
    step, rows, shared = runpy.run_path(str(EXAMPLE))["grpo_step"], PROMPTS[:16], {"model": speaker, "lora": lora}
    with Trainer(optim={"lr": 1e-3}, **shared) as trainer:
        for batch in (rows[:8], rows[8:], rows[:8]):  # the third step begins another epoch
            step(trainer, batch, graded)
        trainer.save(tmp_path / "tuned")
    settings = {"train": {"max_steps": 3, "shuffle": "none"}, "optim": {"lr": 1e-3, "schedule": "constant"}}
    run = preftune.train(
        data=rows,
        judge=graded,
        out=tmp_path / "run",
        sample={"max_tokens": 32},
        eval={"holdout": 0},
        **settings,
        **shared,
    )
    tiny.assert_close_tensors(weights_in(tmp_path / "tuned"), weights_in(run.model_path), 1e-3)
    assert lora or max(move.abs().max() for move in update(run, speaker).values()) > 2e-3
    assert {path.name for path in run.model_path.iterdir()} <= {path.name for path in (tmp_path / "tuned").iterdir()}


def test_rollouts_and_their_log_probabilities(speaker):
    prompts = [TEXTS[0], [{"role": "user", "content": TEXTS[0]}], TEXTS[1]]
    with Trainer(model=speaker) as trainer:
        groups = trainer.sample(prompts, count=4, max_tokens=5, temperature=0.7)
        rollouts = [rollout for group in groups for rollout in group]
        logps = trainer.logprobs(rollouts[::-1])[::-1]
        (greedy,), (again,) = trainer.sample([TEXTS[1]] * 2, temperature=0)
    assert ([len(group) for group in groups], len(set(rollouts))) == ([4, 4, 4], 12)
    assert (
        groups[0][0].prompt_ids == groups[1][0].prompt_ids == as_sampled(CHATS[0] | {"prompt": TEXTS[0]})["prompt_ids"]
    )
    assert [one.token_ids for one in groups[0]] != [one.token_ids for one in groups[1]]
    assert {one.ended for one in rollouts} == {True, False}
    assert greedy.token_ids == again.token_ids
    for rollout, own in zip(rollouts, logps, strict=True):
        assert rollout.text == tiny.tokenizer().decode(rollout.token_ids[: len(rollout.token_ids) - rollout.ended])
        torch.testing.assert_close(
            own, tiny.plain_token_logps(load(speaker), rollout.prompt_ids, rollout.token_ids).detach()
        )


def test_an_adapter_loads_with_peft_as_it_was_trained(speaker, tmp_path):
    with Trainer(model=speaker, lora={"rank": 4}, optim={"lr": 1e-2}) as trainer:
        mixed_steps(trainer)
        (rollout,) = trainer.sample(TEXTS[:1])[0]
        (logps,), folder = trainer.logprobs([rollout]), trainer.save(tmp_path / "new" / "adapter")
    tuned, own = peft.AutoPeftModelForCausalLM.from_pretrained(folder), (rollout.prompt_ids, rollout.token_ids)
    torch.testing.assert_close(logps, tiny.plain_token_logps(tuned, *own).detach(), atol=1e-4, rtol=0)
    assert not torch.allclose(logps, tiny.plain_token_logps(load(speaker), *own), atol=1e-2)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tiny.TEMPLATE


@pytest.mark.parametrize("lora", [{}, {"rank": 4}], ids=["full", "lora"])
def test_a_loaded_state_goes_on_exactly_with_the_first_reference(speaker, tmp_path, lora):
    settings = {"model": speaker, "lora": lora, "optim": {"lr": 1e-3}}
    with Trainer(**settings) as trainer:
        for _ in range(2):
            mixed_steps(trainer, 1)
            trainer.save_state(tmp_path / "state")
        expected = mixed_steps(trainer, 1)
        trainer.save(tmp_path / "whole")
    with Trainer(**settings) as trainer:
        trainer.load_state(tmp_path / "state")
        assert (trainer.step, mixed_steps(trainer, 1)) == (2, expected)
        assert_same_weights(trainer.save(tmp_path / "resumed"), tmp_path / "whole")
    with Trainer(model=tmp_path / "whole") as trainer, pytest.raises(InputError, match="began with another model"):
        trainer.load_state(tmp_path / "state")


def test_distilling_its_own_rollouts(speaker, tmp_path):
    teacher = teacher_in(tmp_path / "teacher")
    with Trainer(model=speaker, teacher=teacher, optim=PLAIN) as trainer:
        rollouts = [group[0] for group in trainer.sample(TEXTS, max_tokens=10)]
        trainer.forward_backward(rollouts, objective={"name": "distill", "beta": 0.5})
        trainer.optim_step()
        trainer.save(tmp_path / "tuned")
    rows = [{"prompt_ids": one.prompt_ids, "answers": [{"token_ids": one.token_ids}]} for one in rollouts]
    _, moves = sgd(speaker, 1, lambda model, *_: {"loss": (1, distill_loss(model, load(teacher), rows, beta=0.5))})
    assert_moved(tmp_path / "tuned", speaker, moves)


def test_a_batch_beyond_the_teachers_context_is_refused(speaker, tmp_path):
    teacher = tiny.saved_model(tmp_path / "teacher", "gpt2", max_position_embeddings=32)
    with Trainer(model=speaker, teacher=teacher) as trainer, pytest.raises(InputError, match=r"row 2: .* limit is 32"):
        trainer.forward_backward([CHATS[0], {"prompt": "w1 " * 40, "completion": "w2"}], objective="distill")


def test_text_is_a_prompt_also_where_the_rows_name_their_columns(speaker):
    with Trainer(model=speaker, data={"columns": {"prompt": "question", "completion": "reply"}}) as trainer:
        (text,), (row,) = trainer.sample(["w1 w2", {"question": "w1 w2"}], max_tokens=2)
    assert text.prompt_ids == row.prompt_ids


def test_the_guides_code_trains_and_saves(speaker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, defined = (EXAMPLE.parents[1] / "docs" / "guides" / "own-loop.md").read_text(encoding="utf-8"), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(speaker)), defined)
        assert defined["update"]["grad_norm"] > 0
    assert (tmp_path / "shorter" / "adapter_model.safetensors").exists()


def test_a_loaded_model_is_tuned_in_place_and_its_start_is_never_guessed(speaker):
    for reference in ({}, {"mode": "live"}):
        model = load(speaker)
        with Trainer(model=model, tokenizer=tiny.tokenizer(), optim=PLAIN, reference=reference) as trainer:
            trainer.forward_backward(CHATS, objective="sft")
            trainer.optim_step()
            if reference:
                loss = trainer.forward_backward(PAIRS, objective="dpo")["loss"]
            else:
                with pytest.raises(InputError, match="tuned in place"):
                    trainer.forward_backward(PAIRS, objective="dpo")
    assert loss == pytest.approx(dpo_loss(model, load(speaker), PAIRS).item(), rel=1e-4)


def test_saving_deletes_none_of_the_users_files_and_loses_no_model(speaker, tmp_path):
    with Trainer(model=speaker) as trainer:
        assert trainer.save(tmp_path / "tuned") == trainer.save(tmp_path / "tuned")
        (notes := tmp_path / "tuned" / "notes.txt").write_text("mine")
        with pytest.raises(InputError, match="so the model is in") as refusal:
            trainer.save(tmp_path / "tuned")
    assert notes.read_text() == "mine"
    assert_same_weights(
        Path(str(refusal.value).partition("the model is in ")[2].partition(" instead")[0]), notes.parent
    )


def test_saving_a_state_deletes_no_folder_that_is_only_named_like_one(speaker, tmp_path):
    with Trainer(model=speaker) as trainer:
        saved = trainer.save(tmp_path / "step-100")
        with pytest.raises(InputError, match="step-100 is no state"):
            trainer.save_state(tmp_path)
        for save in (trainer.save, trainer.save_state):
            with pytest.raises(InputError, match="cannot make the folder"):
                save(saved / "config.json" / "inside")
    assert_same_weights(saved, Path(speaker))


def test_a_runs_checkpoints_are_not_overwritten(train, speaker):
    run = train()
    with Trainer(model=speaker) as trainer, pytest.raises(InputError, match="holds a run's checkpoints"):
        trainer.save_state(run.path / "checkpoints")


def test_a_gradient_that_is_not_finite_changes_no_weight(speaker, tmp_path):
    with Trainer(model=speaker) as trainer:
        trainer.forward_backward(trainer.sample(TEXTS)[0], loss=lambda rollout, logps: logps.sum() * float("inf"))
        assert (trainer.optim_step()["skipped"], trainer.step) == (1, 0)
        assert_same_weights(trainer.save(tmp_path / "same"), Path(speaker))


def test_out_of_memory_is_retried_unless_that_would_lose_a_gradient(speaker, monkeypatch, expect_fallback):
    most, states = [100], Scorer.states

    def limited(scorer, pack, **options):
        if torch.is_grad_enabled() and len(pack.examples) > most[0]:
            raise torch.OutOfMemoryError
        return states(scorer, pack, **options)

    monkeypatch.setattr(Scorer, "states", limited)
    expect_fallback("smaller packs")
    with Trainer(model=speaker) as trainer:
        norms = []
        for most[0] in (100, 6):
            trainer.forward_backward(CHATS, objective="sft")
            norms.append(trainer.optim_step(lr=0)["grad_norm"])
        assert norms[1] == pytest.approx(norms[0], rel=1e-4)
        trainer.forward_backward(CHATS[:1], objective="sft")
        most[0] = 1
        with pytest.raises(RunError, match=r"earlier calls .* discarded too\. Pass train="):
            trainer.forward_backward(CHATS, objective="sft")
        with pytest.raises(InputError, match="no gradient"):
            trainer.optim_step()


WRONG_CALLS = {
    "Pass even one item in a list": lambda trainer, groups: trainer.sample("w1 w2"),
    "one prompt's messages": lambda trainer, groups: trainer.sample([{"role": "user", "content": "w1"}]),
    "no setting 'max_new_tokens'": lambda trainer, groups: trainer.sample(TEXTS, max_new_tokens=3),
    "sample.count": lambda trainer, groups: trainer.sample(TEXTS, count=0),
    "row 2": lambda trainer, groups: trainer.sample(["w1", None]),
    "the list is empty": lambda trainer, groups: trainer.logprobs([]),
    "Flatten the lists": lambda trainer, groups: trainer.forward_backward(groups, loss=curved),
    "either objective=": lambda trainer, groups: trainer.forward_backward(PAIRS),
    "expected rollouts": lambda trainer, groups: trainer.forward_backward(PAIRS, loss=curved),
    "use objective=": lambda trainer, groups: trainer.forward_backward(groups[0], loss="dpo"),
    r"Add \.sum": lambda trainer, groups: trainer.forward_backward(groups[0], loss=lambda _, logps: logps.repeat(2)),
    "has no gradient": lambda trainer, groups: trainer.forward_backward(
        groups[0], loss=lambda _, own: own.sum().item()
    ),
    "dpo takes pairs": lambda trainer, groups: trainer.forward_backward(CHATS, objective="dpo"),
    "pass loss=": lambda trainer, groups: trainer.forward_backward(groups[0], objective="grpo"),
    "does not sample": lambda trainer, groups: trainer.forward_backward(
        CHATS, objective={"name": "distill", "on_policy": True}
    ),
    "gradients are turned off": torch.no_grad()(lambda trainer, _: trainer.forward_backward(CHATS, objective="sft")),
    "finite number": lambda trainer, groups: trainer.forward_backward(CHATS, objective="sft", weight="1"),
    "Call forward_backward first": lambda trainer, groups: trainer.optim_step(),
    "lr must be": lambda trainer, groups: trainer.optim_step(lr=-1),
    "holds no whole state": lambda trainer, groups: trainer.load_state("absent"),
}


def test_wrong_calls_get_a_clear_error_and_leave_it_usable(speaker):
    with Trainer(model=speaker) as trainer:
        groups = trainer.sample(TEXTS, count=2, max_tokens=4)
        for message, call in WRONG_CALLS.items():
            with pytest.raises(InputError, match=message):
                call(trainer, groups)
        trainer.forward_backward(groups[0], loss=lambda one, logps: logps.sum() if one is groups[0][0] else 0)
        with pytest.raises(InputError, match="Call optim_step first"):
            trainer.save_state("state")
        assert trainer.optim_step()["grad_norm"] > 0
    with pytest.raises(InputError, match="is closed"):
        trainer.sample(TEXTS)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": None}, "no model was given"),
        ({"data": "pairs.jsonl"}, r"data\.path has no effect"),
        ({"optim": {"schedule": "cosine"}}, r"optim_step\(lr="),
        ({"optim": {"warmup": 3}}, r"optim_step\(lr="),
        ({"objective": "kto"}, "Pass it to forward_backward"),
        ({"train": {"batch_size": 4}}, r"train\.batch_size has no effect"),
        ({"judge": graded}, "judge has no effect"),
        ({"lroa": {}}, "Did you mean"),
    ],
)
def test_sections_that_only_a_run_can_use_are_refused(speaker, sections, message):
    with pytest.raises(InputError, match=message):
        Trainer(**{"model": speaker} | sections)
