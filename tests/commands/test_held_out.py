import os
import signal

import datasets
import pytest
import tiny
from evaluation.cases import result_of
from runs import column

import preftune


def stop_at_step_one(line):
    if line["step"] == 1:
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_run_keeps_the_holdout_that_was_the_default_when_it_began(train, tmp_path):
    data = tiny.write_rows(tmp_path / "many.jsonl", tiny.pairs(100))
    settings = {"data": data, "train": {"max_steps": 2}}
    # The first release held out 5% of these, and wrote that share into the run's config.
    first = train(**settings, eval={"holdout": 0.05, "samples": 0}, callbacks=[stop_at_step_one])
    assert column(first, "step") == [1]
    run = train(**settings, eval={"samples": 0}, resume=True)
    assert column(run, "step") == [1, 2]
    assert result_of(run)["prompts"] == preftune.evaluate(run, eval={"samples": 0})["prompts"] == 5
    assert result_of(train("new", **settings, eval={"samples": 0}))["prompts"] == 20


def test_prompts_that_were_trained_on_are_left_out_of_the_verdict_and_counted(train, tmp_path):
    rows = [row | {"prompt": f"w{number % 10} w{number // 10}"} for number, row in enumerate(tiny.pairs(40))]
    parts = {"train": rows[:15], "mixed": rows[10:], "unseen": rows[15:]}
    data, mixed, unseen = (tiny.write_rows(tmp_path / f"{name}.jsonl", part) for name, part in parts.items())
    run = train(data=data, eval={"data": mixed, "samples": 0})
    results = [result_of(run), *(preftune.evaluate(run, data=path, eval={"samples": 0}) for path in (mixed, unseen))]
    assert [(result["prompts"], result.get("trained_prompts_left_out")) for result in results] == [
        (25, 5),
        (25, 5),
        (25, None),
    ]
    assert results[0]["rewards/margins"] == pytest.approx(results[2]["rewards/margins"], abs=1e-5)
    assert preftune.evaluate(run, data=data, eval={"samples": 0})["verdict"] != "better"


def test_check_reads_the_test_data_from_a_file_or_from_memory(tmp_path):
    rows = tiny.pairs(4)
    broken = tiny.write_rows(tmp_path / "test.jsonl", [rows[0], rows[1] | {"chosen": None}])
    result = preftune.check(data=rows, eval={"test_data": broken})
    assert not result["ok"]
    assert "test.jsonl, line 2" in result["errors"][0]
    result = preftune.check(data=rows, eval={"data": rows[:1], "test_data": datasets.Dataset.from_list(rows[:2])})
    assert (result["ok"], result["validation"]["shared_prompts"], result["test"]["shared_prompts"]) == (True, 1, 2)
