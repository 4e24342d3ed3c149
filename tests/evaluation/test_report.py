import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tiny
import transformers
from evaluation import cases
from evaluation.browser import Browser
from runs import Crash, crash_at
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import preftune
from preftune.core.types import Answer
from preftune.evaluation.evidence import _shaded_tokens
from preftune.evaluation.report.charts import Series, line_chart

MARKUP = "<script>console.error(1)</script><img src=absent.png> [red]x[/red] {{ 7 * 7 }} \x1b[31m"
SHOWN = MARKUP.replace("\x1b", "\\x1b")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = shutil.which("chromium")
    if program is None:
        pytest.skip("chromium is not on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def test_the_browser_notices_requests_and_errors(browser, tmp_path):
    (tmp_path / "raw.html").write_text(MARKUP)
    requests, console = browser.open(tmp_path / "raw.html")
    assert (tmp_path / "absent.png").as_uri() in requests
    assert console


@pytest.mark.parametrize(("width", "scheme"), [(1100, "light"), (1100, "dark"), (340, "light")])
def test_the_report_opens_offline_and_fits(browser, healthy, width, scheme):
    page = healthy.path / "report.html"
    assert browser.open(page, width, scheme=scheme) == ([page.as_uri()], [])
    headings = browser.value("[...document.querySelectorAll('h1, h2')].map(h => h.textContent)")
    assert headings[0] == "Better"
    assert {"Curves", "Margins", "Generations", "Most clearly learned", "Data audit", "Where the time went"} < {
        *headings
    }
    assert browser.value("document.documentElement.scrollWidth") <= width
    chart, curve = (
        browser.value(f"document.querySelector('{tag}').getBoundingClientRect().width") for tag in ("svg", "path")
    )
    assert 2 * curve > chart > 280
    page_red, ink_red = (
        int(browser.value(f"getComputedStyle(document.body).{name}")[4:].split(",")[0])
        for name in ("backgroundColor", "color")
    )
    assert (page_red - ink_red) * (1 if scheme == "light" else -1) > 180


def test_markup_in_the_data_stays_text(browser, tmp_path, capfd):
    rows = [{"prompt": f"{n} {MARKUP}", "chosen": f"a {MARKUP}", "rejected": "b"} for n in range(4)]
    data = tiny.write_rows(tmp_path / "<img src=x>.jsonl", rows)
    settings = {"tokenizer": byte_tokenizer(), "eval": {"holdout": 0.5, "sample_tokens": 4}, "optim": {"lr": 1e-3}}
    run = preftune.train(model=tiny.model(vocab_size=257), data=data, out=tmp_path / "<i>[red]\x1b[1m", **settings)
    terminal = capfd.readouterr().err
    assert "\x1b" not in terminal
    assert "<i>[red]\\x1b[1m" in terminal
    page = run.path / "report.html"
    requests, console = browser.open(page)
    assert (len(requests), console) == (1, [])
    assert browser.value("document.querySelectorAll('script, img, main i').length") == 0
    texts = browser.value("[...document.querySelectorAll('.text')].map(p => p.textContent)")
    assert f"a {SHOWN}</s>" in texts
    assert any(text.endswith(SHOWN) and text[0].isdigit() for text in texts)


def test_runs_are_compared(browser, healthy, tune, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = tune(tiny.pairs(20), "other", optim={"lr": 1e-9}, eval={"samples": 0})
    assert command("report", healthy.path, other.path)[:2] == (0, "comparison.html\n")
    assert browser.open(tmp_path / "comparison.html", 340)[1] == []
    assert browser.value("[...document.querySelectorAll('h1')].map(h => h.textContent)") == [
        "Ranking",
        "Better",
        "Cannot tell",
    ]
    assert browser.value("document.querySelector('svg').querySelectorAll('path').length") == 4
    assert browser.value("document.documentElement.scrollWidth") <= 340
    text = browser.value("document.body.innerText")
    assert "optim.lr\t0.001\t1e-09" in text
    assert "evaluated on different data" in text


def test_a_planted_label_error_is_the_most_wrongly_ranked(copy, tmp_path):
    rows = tiny.pairs(24, seed=77)
    rows[6] |= {"chosen": rows[6]["rejected"], "rejected": rows[6]["chosen"]}
    preftune.evaluate(copy, data=tiny.write_rows(tmp_path / "unseen.jsonl", rows), eval={"samples": 0})
    (wrong,) = json.loads(next((copy.path / "evaluations").glob("*.json")).read_text())["wrong"]
    assert (wrong["prompt"], wrong["source"][-6:]) == (rows[6]["prompt"], "line 7")
    chosen = wrong["answers"][0]
    assert min(chosen["tokens"], key=lambda token: token[1])[0] == "bad"
    assert 0.1 * sum(change for _, change in chosen["tokens"]) == pytest.approx(chosen["reward"], abs=1e-3)
    assert "line 7" in next((copy.path / "evaluations").glob("*.html")).read_text().partition("Most wrongly ranked")[2]


def test_shading_keeps_characters_whole_and_unscored_tokens_blank():
    tokenizer = byte_tokenizer()
    answer = Answer(np.array(tokenizer.encode("a é")), scored=np.array([True, False, True, True]))
    assert _shaded_tokens(tokenizer, answer, np.array([1.0, 2.0, 3.0])) == [("a", 1), (" ", 0), ("é", 5)]


def test_an_unfinished_run_has_a_report(tune, tmp_path, command):
    with pytest.raises(Crash):
        tune(tiny.pairs(20), train={"batch_size": 4}, eval={"samples": 2, "every": 1}, callbacks=[crash_at(2)])
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "spl')
    page = preftune.report(tmp_path / "run").read_text()
    assert "it is at step 2 of 4" in page
    assert all(part in page for part in ("<h1>Cannot tell", "<path", "Generations", "Data audit"))
    assert "has no final model" in command("eval", tmp_path / "run")[2]


def test_a_report_needs_neither_torch_nor_the_model(copy, tmp_path):
    shutil.rmtree(copy.model_path)
    script = "import sys, preftune; preftune.report(sys.argv[1], out=sys.argv[2]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, copy.path, tmp_path / "page.html"], check=True)
    assert cases.result_of(copy)["summary"][2] in (tmp_path / "page.html").read_text()


def test_a_damaged_evaluation_or_an_unwritable_page_gets_a_clear_error(copy):
    with pytest.raises(preftune.InputError, match="Cannot write"):
        preftune.report(copy, out=copy.path / "absent/page.html")
    with pytest.raises(preftune.InputError, match="is a folder"):
        preftune.report(copy, out=".")
    with pytest.raises(preftune.InputError, match="got list"):
        preftune.report([copy, copy])
    (copy.path / "evaluation.json").write_text('{"version": 1, "result": {}}')
    with pytest.raises(preftune.InputError, match="not as preftune wrote it"):
        preftune.report(copy)


@pytest.mark.parametrize(
    "values",
    [[0.0], [0.69314] * 3, [1e-9, 3e-9], [-250.0, -250.0], [1.0, 1e38], [0.693147, 0.693148], list(range(100_000))],
    ids=len,
)
def test_any_curve_stays_small_and_inside_its_frame(values):
    chart = line_chart("", [Series(list(enumerate(values)))])
    heights = [float(height) for height in re.findall(r"[ML] \S+ ([^ \"]+)", chart)]
    assert 0 < len(heights) <= 200
    assert -1e-6 <= min(heights) <= max(heights) <= 200
    labels = re.findall(r'text-anchor="end"[^>]*>([^<]+)<', chart)
    assert len(set(labels)) == len(labels) >= 2
