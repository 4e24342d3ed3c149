"""Each check fires on a real run built to have its fault, and none on healthy runs."""

import math

import pytest
import tiny
from evaluation import cases
from evaluation.cases import checks, result_of

import preftune
from preftune.evaluation.health import sample_findings
from preftune.evaluation.samples import Samples
from preftune.objectives.traits import Traits
from preftune.sampling.sample import Sample

NO_SAMPLES = {"samples": 0}


@pytest.mark.parametrize("seed", range(5))
def test_a_healthy_run_is_better_and_warns_of_nothing(tune, seed, caplog):
    run = tune(tiny.pairs(120, seed), train={"seed": seed, "batch_size": 8})
    result = result_of(run)
    assert (result["verdict"], result["findings"], result["samples"]) == ("better", [], 16)
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    assert "Verdict: better." in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_labels_claim_no_gain(tune, seed):
    result = result_of(tune(cases.shuffled(120, seed), eval=NO_SAMPLES | {"holdout": 0.4}, train={"epochs": 2}))
    assert result["prompts"] == 48
    assert result["verdict"] != "better"


@pytest.mark.parametrize(
    "settings",
    [
        {"optim": {"lr": 1e-9}},
        {"reference": {"sync_every": 1, "sync_alpha": 1.0}},
        {"optim": {"lr": 1e-9}, "objective": "simpo", "eval": NO_SAMPLES},
    ],
    ids=["low rate", "the reference follows", "no reference"],
)
def test_nothing_learned(tune, settings, caplog):
    run = tune(tiny.pairs(24), train={"batch_size": 2}, **{"eval": {"holdout": 0}} | settings)
    assert checks(result_of(run)) == {"nothing_learned"}
    assert "Nothing is learned" in caplog.text.partition("Verdict")[0]
    assert ("reference.sync_every" if "reference" in settings else "optim.lr") in caplog.text


def test_a_long_warm_up_is_not_called_stuck(tune, caplog):
    settings = {"train": {"batch_size": 2, "max_steps": 1000}, "optim": {"lr": 1e-6}, "reference": {"mode": "live"}}
    with pytest.raises(ZeroDivisionError):
        tune(tiny.pairs(8), eval={"holdout": 0}, callbacks=[lambda line: 1 / (line["step"] - 20)], **settings)
    assert "Nothing is learned" not in caplog.text


@pytest.mark.parametrize("mode", ["precompute", "live", "data"])
def test_eight_pairs_overfit_with_every_reference_mode(tune, speaker, tmp_path, mode):
    rows = tiny.pairs(8)
    if mode == "data":
        rows = preftune.score(model=speaker, data=rows, out=tmp_path / "scored.jsonl")
    settings = {"optim": {"lr": 5e-3, "schedule": "constant"}, "train": {"max_steps": 12}, "eval": {"holdout": 0}}
    run = tune(rows, reference={"mode": mode}, **settings)
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert run.metrics[-1]["loss"] < 0.3
    assert not checks(result_of(run)) & {"nothing_learned", "first_step"}


def test_beta_zero_is_refused_and_equal_answers_are_named(tune, caplog):
    rows = [*tiny.pairs(2), {"prompt": "w1", "chosen": "w2", "rejected": "w2"}]
    with pytest.raises(preftune.InputError, match=r"objective\.beta"):
        tune(rows, objective={"beta": 0})
    tune(rows, eval={"holdout": 0})
    assert any("identical" in line and line.endswith("row 3") for line in caplog.messages)


@pytest.mark.parametrize("holdout", [0.2, 0])
def test_chosen_likelihood_collapsing(tune, holdout, caplog):
    settings = {"objective": {"beta": 0.01}, "train": {"batch_size": 8}}
    settings["optim"] = {"lr": 3e-2, "schedule": "constant"}
    result = result_of(
        tune(tiny.pairs(100), eval={"holdout": holdout, "sample_tokens": 12 if holdout else None}, **settings)
    )
    assert checks(result) >= ({"chosen_collapse", "drift"} if holdout else {"chosen_collapse"})
    assert result["verdict"] != "better"
    assert "objective.sft_weight" in caplog.text.partition("Verdict")[0]


def test_length_exploited(tune, caplog):
    result = result_of(tune(cases.mostly_longer(300), optim={"lr": 3e-3}, eval={"holdout": 0.4, "sample_tokens": 32}))
    assert "the chosen answer is longer in 74%" in caplog.text
    assert result["rewards/accuracies_interval"][0] > 0.5
    assert (result["verdict"], checks(result)) == ("unclear", {"length"})
    assert [finding["evidence"].split()[1] for finding in result["findings"]] == ["grew", "model"]


def test_overfitting(tune):
    settings = {"optim": {"lr": 1e-2}, "objective": {"beta": 0.5}, "train": {"epochs": 5}}
    assert "overfitting" in checks(result_of(tune(cases.shuffled(64, 0), eval=NO_SAMPLES, **settings)))


def test_degenerate_generations_are_caught_during_the_run(tune, caplog):
    settings = {"optim": {"lr": 1e-2}, "objective": {"sft_weight": 1}, "train": {"epochs": 4, "batch_size": 8}}
    run = tune(cases.looping(64), eval={"samples": 8, "holdout": 0.35, "every": 16, "sample_tokens": 32}, **settings)
    result = result_of(run)
    assert (result["rewards/accuracies"], result["verdict"]) == (1, "worse")
    assert result["samples/looping"] > 0.5 > result["samples/looping_before"]
    assert "own answers got worse" in caplog.text.partition("Verdict")[0]
    assert "<figcaption>Share of phrases that are repeats" in (run.path / "report.html").read_text()


def test_a_first_step_at_which_policy_and_reference_disagree(tune, tiny_model, tmp_path, caplog):
    stale = preftune.score(model=tiny_model, data=tiny.pairs(8), out=tmp_path / "scored.jsonl")
    run = tune(stale, reference={"mode": "data"}, eval={"holdout": 0})
    assert checks(result_of(run)) == {"first_step"}
    assert "preftune score" in caplog.text.partition("Verdict")[0]


def test_another_reference_is_no_gain_by_itself(tune, tiny_model):
    run = tune(tiny.pairs(40), reference={"path": tiny_model}, optim={"lr": 1e-9}, eval=NO_SAMPLES | {"holdout": 0.6})
    result = result_of(run)
    assert (result["rewards/accuracies"], checks(result)) == (0.5, {"first_step"})


def test_short_answers_that_a_judge_rewards_may_well_be_alike():
    rambling = [Sample(list(range(start, start + 20)), "So, well", True) for start in range(0, 480, 20)]

    def harms(length, judged):
        samples = Samples(rambling, [Sample(list(range(length)), "Yes", True)] * 24)
        return any(one.effect == "harm" for one in sample_findings(samples.metrics(), samples, Traits(), judged))

    assert [harms(2, judged=True), harms(2, judged=False), harms(60, judged=True)] == [False, True, True]
