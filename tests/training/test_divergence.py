import json
import os
import signal

import pytest
import tiny
import torch
from runs import assert_identical, assert_same_weights, saved_steps, weights_in
from scored import engine_for

import preftune
from preftune.core.types import Needs
from preftune.run import loop
from preftune.training import checkpoints
from preftune.training.divergence import weight_condition


def stop_at(step):
    return lambda line: os.kill(os.getpid(), signal.SIGTERM) if line["step"] == step else None


@pytest.mark.parametrize(
    ("lr", "settings"),
    [
        (1e30, {"checkpoint": {"every": 3}}),
        (1e30, {"checkpoint": {"every": 1, "keep_last": 1}, "lora": {"rank": 2}}),
        (1e12, {"checkpoint": {"every": 1, "keep_last": 1}}),
        (1e38, {"checkpoint": {"keep_last": 0}, "objective": "kto"}),
    ],
    ids=str,
)
def test_divergence_keeps_the_healthy_checkpoints_and_resuming_goes_back_to_them(train, caplog, lr, settings):
    settings = settings | {"train": {"max_steps": 9}, "resume": True}
    run = train(callbacks=[stop_at(4)], **settings)
    before, model = saved_steps(run.path), weights_in(run.model_path)
    for _ in range(2):
        with pytest.raises(preftune.RunError, match=r"diverged.*Lower optim.lr.*--resume.*step-4\.$"):
            train(optim={"lr": lr, "weight_decay": 0.1}, **settings)
        assert saved_steps(run.path) == before
    assert "pairs.jsonl, line" not in caplog.text
    torch.testing.assert_close(weights_in(run.model_path), model, rtol=0, atol=0)
    assert_identical(train(**settings), train("unbroken", **settings))


@pytest.mark.parametrize("callbacks", [[], [stop_at(1)]], ids=["at the end", "at a signal"])
def test_a_last_update_that_diverges_leaves_no_model(train, tmp_path, callbacks):
    settings = {"train": {"max_steps": 1 + len(callbacks)}, "resume": True}
    with pytest.raises(preftune.RunError, match=r"diverged.*starts from the first step"):
        train(optim={"lr": 1e38, "warmup": 0}, callbacks=callbacks, **settings)
    assert not (tmp_path / "run" / "model").exists()
    assert saved_steps(tmp_path / "run") == []
    assert train(**settings).status == "finished"


def test_finite_but_wrecked_weights_do_not_push_a_healthy_checkpoint_out(train, tmp_path, caplog):
    settings = {"checkpoint": {"every": 1, "keep_last": 1}, "train": {"max_steps": 5}, "resume": True}
    train(callbacks=[stop_at(2)], **settings)
    run = train(optim={"lr": 5.0}, **settings)
    assert saved_steps(run.path) == [2, 5]
    preftune.export(run, out=tmp_path / "out")
    assert "step 5 may have diverged" in caplog.text


def test_a_wrecked_checkpoint_of_the_first_release_is_not_exported_or_resumed_twice(train, tmp_path, monkeypatch):
    settings = {"train": {"max_steps": 5}, "resume": True}
    run = train(callbacks=[stop_at(2)], **settings)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "weight_condition", lambda *_: "healthy")
        train(optim={"lr": 1e39}, callbacks=[stop_at(3)], **settings)
    wrecked = checkpoints.Checkpoint(run.path / "checkpoints" / "step-3", 3)
    manifest = wrecked.manifest()
    del manifest["state"]["condition"]
    checkpoints._write_manifest(wrecked.folder, manifest)
    with pytest.raises(preftune.InputError, match="NaN or infinite"):
        preftune.export(run, out=tmp_path / "out")
    with pytest.raises(preftune.RunError, match=r"goes on from .*step-2"):
        train(**settings)
    assert_identical(train(**settings), train("unbroken", **settings))


@pytest.mark.parametrize("room_for_a_checkpoint", [True, False])
def test_a_failed_write_of_the_model_says_what_is_left(train, tmp_path, monkeypatch, room_for_a_checkpoint):
    def full(*arguments, **keywords):
        raise OSError(28, "No space left on device")

    settings = {"checkpoint": {"keep_last": 0}, "resume": True}
    left = r"goes on from .*step-3" if room_for_a_checkpoint else "there is no checkpoint"
    with monkeypatch.context() as patch:
        patch.setattr("preftune.scoring.engine.save_model", full)
        if not room_for_a_checkpoint:
            patch.setattr(checkpoints, "_write_manifest", full)
        with pytest.raises(preftune.RunError, match=left):
            train(**settings)
    assert saved_steps(tmp_path / "run") == [3] * room_for_a_checkpoint
    assert_identical(train(**settings), train("unbroken", **settings))


def test_resuming_a_finished_run_mends_its_model_folder(train, tmp_path):
    run = train()
    expected = preftune.export(run, out=tmp_path / "expected")
    weights = run.model_path / "model.safetensors"

    def as_in_the_first_release():
        record = json.loads((run.path / "run.json").read_text())
        del record["model_files"]
        (run.path / "run.json").write_text(json.dumps(record))
        os.truncate(weights, 5000)

    for harm in (
        lambda: os.truncate(weights, 5000),
        lambda: weights.write_bytes(weights.read_bytes()[:-4] + bytes(4)),
        lambda: os.truncate(run.model_path / "tokenizer.json", 10),
        (run.model_path / "config.json").unlink,
        as_in_the_first_release,
    ):
        harm()
        assert train(resume=True).status == "finished"
        assert_same_weights(run.model_path, expected)
        for name in ("tokenizer.json", "config.json"):
            assert json.loads((run.model_path / name).read_text())

    (run.model_path / "generation_config.json").write_text('{"max_new_tokens": 9}')
    train(resume=True)
    assert "max_new_tokens" in (run.model_path / "generation_config.json").read_text()


def test_a_damaged_model_with_no_checkpoint_is_refused(train):
    run = train(checkpoint={"keep_last": 0})
    os.truncate(run.model_path / "model.safetensors", 5000)
    with pytest.raises(preftune.InputError, match=r"model is damaged.*no checkpoint"):
        train(resume=True)


def test_no_emptied_or_missing_entry_of_the_record_gives_a_traceback(train, tmp_path):
    run = train()
    file = run.path / "run.json"
    record, refused = json.loads(file.read_text()), set()
    for key in record:
        without = {name: value for name, value in record.items() if name != key}
        for spoilt in (without, record | {key: {}}):
            file.write_text(json.dumps(spoilt))
            for verb in (lambda: train(resume=True), lambda: preftune.report(run)):
                try:
                    verb()
                except preftune.InputError as error:
                    refused.add((key, "run.json is damaged" in str(error)))
                    break
    assert {("fingerprints", True), ("settings", True), ("counts", True), ("adapter", True)} <= refused
    assert all(clear for _, clear in refused)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_the_trial_of_the_weights_is_short_and_sees_one_that_no_token_reaches(value):
    model, rows = tiny.model(tie_word_embeddings=False), [tiny.example([3] * 30, [4] * 25, [5] * 25)]
    engine = engine_for(model)
    assert weight_condition(engine, Needs(), rows) == "healthy"
    assert engine.tokens_computed == 31
    model.get_input_embeddings().weight.data[9, 1] = value
    assert weight_condition(engine, Needs(), rows) == "diverged"
