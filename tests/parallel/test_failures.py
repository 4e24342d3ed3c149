"""When one rank fails or is killed, every other ends within a minute and says why."""

import re

import pytest
import tiny
from forks import Fork, finish, stop
from parallel.launch import free_port, selected, start_ranks

import preftune
from preftune.config import load_config


def seconds_to_last_word(logs):
    failed = min(float(at) for log in logs for at in re.findall(r"failing at ([\d.]+)", log.read_text()))
    return max(log.stat().st_mtime for log in logs) - failed


@pytest.fixture(scope="module", autouse=True)
def scenarios(request, tmp_path_factory):
    """They mostly wait, so all start at once, and the test of torchrun runs meanwhile."""
    cases = selected(request, "outcome")
    ranks = {case: start_ranks(2, "parallel.failing", [case], tmp_path_factory.mktemp(case)) for case in cases}
    yield ranks
    stop([rank for pair in ranks.values() for rank in pair])


@pytest.fixture
def outcome(scenarios, case):
    """A scenario's exit statuses and logs."""
    return finish(scenarios[case], timeout=240), [rank.log for rank in scenarios[case]]


def on_two_nodes(program, folder):
    folder.mkdir()
    launcher = ["--nnodes=2", "--nproc-per-node=1", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=test"]
    logs = [folder / f"node-{node}.log" for node in range(2)]
    return finish([Fork("torch.distributed.run", [*launcher, *program], log) for log in logs], timeout=400), logs


def test_two_torchrun_nodes_end_when_one_is_killed_and_resume(tmp_path):
    model, data = tiny.saved_model(tmp_path / "model"), tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(9))
    command = ["train", "--model", model, "--data", data, "--out", tmp_path / "two", "--resume"]
    command += ["train.batch_size=3", "optim.name=sgd", "optim.lr=0.05", "checkpoint.every=1"]
    killed = ["-m", "parallel.failing", "train_until_killed", *command, "parallel.shard=2"]

    statuses, logs = on_two_nodes(killed, tmp_path / "first")
    assert 0 not in statuses
    assert any("Process 0 lost contact with another" in log.read_text() for log in logs)
    assert seconds_to_last_word(logs) < 60

    statuses, logs = on_two_nodes(["-m", "preftune", *command], tmp_path / "second")
    assert statuses == [0, 0], [log.read_text() for log in logs]
    assert sum("Resuming from" in log.read_text() for log in logs) == 1
    # A run that began sharded goes on replicated, which is the default for a model that fits, and is not stored.
    assert any("2 processes: parallel.replicate=2" in log.read_text() for log in logs)
    assert load_config(tmp_path / "two" / "config.yaml").parallel.replicate == 1

    preftune.train(
        model=model, data=data, out=tmp_path / "one", train={"batch_size": 3}, optim={"name": "sgd", "lr": 0.05}
    )
    for name in ("loss", "grad_norm"):
        two, one = ([line[name] for line in tiny.read_metrics(tmp_path / run)] for run in ("two", "one"))
        assert len(two) == 3
        assert two == pytest.approx(one, rel=1e-4)


@pytest.mark.parametrize("case", ["error_beside_a_stuck_rank", "error_beside_a_collective"])
def test_one_ranks_error_ends_the_others_with_its_message(outcome):
    statuses, logs = outcome
    assert statuses == [1, 1]
    assert "Process 1 failed: ValueError: row 7 is cursed" in logs[0].read_text()
    assert 'raise ValueError("row 7 is cursed")' in logs[1].read_text()
    assert seconds_to_last_word(logs) < 60


@pytest.mark.parametrize("case", ["killed_beside_a_stuck_rank"])
def test_a_killed_rank_ends_the_others(outcome):
    statuses, logs = outcome
    assert statuses == [-9, 1]
    assert "Process 1 lost contact with another, which was killed" in logs[1].read_text()
    assert seconds_to_last_word(logs) < 60


@pytest.mark.parametrize("case", ["long_wait"])
def test_a_long_wait_for_the_first_rank_is_no_failure(outcome):
    statuses, logs = outcome
    assert statuses == [0, 0], logs[1].read_text()


@pytest.mark.parametrize("case", ["a_shard_out_of_memory"])
def test_when_one_shard_runs_out_of_memory_all_stop_with_advice(outcome):
    statuses, logs = outcome
    assert statuses == [1, 1]
    for log in logs:
        assert re.search(r"Out of memory\. Set train\.pack_tokens=\d+ .*set model\.recompute=true", log.read_text())


@pytest.mark.parametrize("case", ["slow_tokenising_in_the_callers_group"])
def test_the_callers_own_group_does_not_time_out(outcome):
    statuses, logs = outcome
    assert statuses == [0, 0], logs[1].read_text()
    assert "status finished" in logs[1].read_text()


@pytest.mark.parametrize("case", ["wrong_input_everywhere"])
def test_an_error_on_every_rank_reaches_the_caller(outcome):
    statuses, logs = outcome
    assert statuses == [0, 0]
    for log in logs:
        assert "caught data.path: no such file; group ended: True" in log.read_text()
