import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from data_helpers import (
    CHATML,
    LLAMA3,
    assistant,
    id_pair,
    jsonl,
    make_tokenizer,
    pair,
    plain,
    prepared,
    user,
)

from preftune.core.errors import InputError
from preftune.data import preparing

LONG = id_pair(range(30), [7] * 5, [8] * 50, ref_chosen_logps=-1, ref_rejected_logps=-2)
SHORT = id_pair([1], [2], [3])
MIXED = [
    {
        "prompt": "a",
        "answers": [{"text": "b", "rank": 1, "reward": 0}, {"text": "c", "rank": 0, "reward": 2}],
    },
    {"prompt": "d", "answers": [{"text": "e", "label": False, "ref_logp": -1.5}], "weight": 0.5},
    {"prompt": "f", "answers": [{"text": text, "reward": len(text)} for text in ("g", "hh", "ii")]},
    {"prompt": "j", "answers": [{"text": "k"}]},
    {"prompt": "l", "answers": [{"text": t, "rank": int(t == "o")} for t in "mno"], "final_token": True},
    {
        "prompt": [user("p")],
        "answers": [
            {"messages": [assistant("q"), user("r"), assistant("s")], "rank": 0},
            {"text": "t", "rank": 1},
        ],
    },
]


@pytest.fixture
def mixed():
    return prepared(MIXED, make_tokenizer(CHATML))


@pytest.fixture
def builds(monkeypatch):
    folders, build = [], preparing.build
    monkeypatch.setattr(preparing, "build", lambda job, folder: (folders.append(folder), build(job, folder)))
    return folders


def test_a_malformed_row_stops_the_run_unless_it_may_be_dropped(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [pair(), {"prompt": "a", "chosen": "b"}, pair("c")])
    for _ in range(2):  # the second time, the cache holds the rows that were kept
        with pytest.raises(InputError, match=r"a\.jsonl, line 2: field `rejected`.*data\.invalid=drop"):
            prepared(path=path)
        corpus = prepared(path=path, invalid="drop")
    assert corpus.counts == {"read": 3, "kept": 2, "dropped": 1, "dropped_malformed": 1, "cut": 0}
    assert [example.source for example in corpus] == [f"{path}, line 1", f"{path}, line 3"]


def test_rows_that_teach_nothing_are_skipped_and_counted():
    rows = [
        {"prompt": "a", "completions": list(texts), "scores": scores}
        for texts, scores in (("bc", [1, 1]), ("bb", [1, 2]))
    ]
    with pytest.raises(InputError, match=r"no usable rows.*no answer ranked above.*row 1.*identical.*row 2"):
        prepared(rows)
    corpus = prepared([*rows, {**rows[0], "scores": [0, 1]}])
    assert (len(corpus), corpus.counts["dropped_tied"], corpus.counts["dropped_identical"]) == (1, 1, 1)


def test_answers_that_the_template_makes_identical_are_skipped():
    assert prepared([pair(), pair("a", "b ", " b")], make_tokenizer(LLAMA3)).counts["dropped_identical"] == 1


def test_nothing_is_cut_unasked():
    assert prepared([LONG], context=80).max_tokens == 80
    for limit in ({"max_tokens": 32}, {"context": 79}):
        with pytest.raises(InputError, match=r"row 2: it has 80 tokens \(prompt 30, answer 50\)"):
            prepared([SHORT, LONG], invalid="drop", **limit)
    assert prepared([SHORT, LONG], max_tokens=32, overlong="drop").counts["dropped_overlong"] == 1
    with pytest.raises(InputError, match="more than the model's context"):
        prepared([SHORT], max_tokens=100, context=80)


def test_truncation_adds_nothing_and_never_leaves_a_useless_row():
    alike, no_room = id_pair(range(30), [7] * 20 + [1], [7] * 20 + [2]), id_pair(range(40), [1], [2])
    corpus = prepared([LONG, alike, no_room], max_tokens=40, overlong="truncate")
    (example,) = corpus
    assert [(a.tokens.tolist(), a.ref_logp) for a in example.answers] == [([7] * 5, -1), ([8] * 10, None)]
    assert corpus.counts == {
        "read": 3,
        "kept": 1,
        "dropped": 2,
        "dropped_overlong": 1,
        "dropped_identical_after_cut": 1,
        "cut": 1,
    }
    assert plain(prepared([corpus.canonical(0)])[0]) == plain(example)
    (text,) = prepared([pair(chosen=" blue" * 9)], max_tokens=6, overlong="truncate")
    assert [1 in answer.tokens for answer in text.answers] == [False, True]


def test_ids_outside_the_vocabulary_are_malformed():
    assert len(prepared([SHORT], vocab_size=4)) == 1
    with pytest.raises(InputError, match="row 1: the token id 3 is outside the model's vocabulary of 3"):
        prepared([SHORT], vocab_size=3)


def test_profile_and_sizes_of_the_whole_and_of_a_view(mixed):
    assert mixed.profile.counts == {
        **dict.fromkeys(("ranked", "labelled", "single", "final_token"), 1),
        **dict.fromkeys(("undesirable", "weighted", "several_chosen"), 1),
        "pair": 2,
        "no_reward": 4,
        "no_ref_logp": 5,
    }
    view = mixed.select([5, 1])
    assert view.profile.size == 2
    assert (view.profile.first["pair"], view.profile.first["weighted"]) == (
        "the data, row 6",
        "the data, row 2",
    )
    assert "ranked" not in view.profile.counts
    assert view.sizes.tolist() == [len(e.prompt) + sum(len(a.tokens) for a in e.answers) for e in view]
    assert mixed.select([]).profile.counts == {}
    assert plain(mixed[-1]) == plain(mixed[4:][1]) == plain(view[0])


def test_unpaired_puts_the_chosen_answer_first(mixed):
    view = mixed.select([1, 0, 0]).unpaired()
    assert [[(a.label, a.rank, a.reward) for a in example.answers] for example in view] == [
        [(False, None, None)],
        *[[(True, None, 2)], [(False, None, 0)]] * 2,
    ]
    assert view.canonical(1)["answers"][0]["text"] == "c"
    assert (view.profile.counts["labelled"], view.profile.counts["desirable"]) == (5, 2)
    assert mixed[0].answers[0].label is None


def test_the_canonical_form_reads_back_with_any_tokenizer(mixed):
    for corpus in (mixed, mixed.unpaired()):
        rows = json.loads(json.dumps([corpus.canonical(index) for index in range(len(corpus))]))
        again = prepared(rows, make_tokenizer(LLAMA3))
        assert list(map(plain, again)) == list(map(plain, corpus))
        assert again.fingerprint == corpus.fingerprint


def test_the_fingerprint_follows_content_and_order_but_not_paths(tmp_path):
    rows = [pair(), pair("The sea is")]
    base = prepared(rows)
    assert prepared(path=jsonl(tmp_path / "a.jsonl", rows)).fingerprint == base.fingerprint
    assert prepared(rows[::-1]).fingerprint == base.select([1, 0]).fingerprint
    changes = [pair(weight=2), pair(chosen=" green", rejected=" blue"), pair(chosen=" grey")]
    others = [base.select([1, 0]), base.unpaired(), *(prepared([row, rows[1]]) for row in changes)]
    assert len({corpus.fingerprint for corpus in (base, *others)}) == 6


def test_the_cache_is_keyed_by_content_tokenizer_template_and_settings(tmp_path, builds):
    path = jsonl(tmp_path / "a.jsonl", [pair()])
    prepared(path=path)
    moved = prepared(path=jsonl(tmp_path / "b.jsonl", [pair()]))
    assert (len(builds), moved[0].source) == (1, f"{tmp_path / 'b.jsonl'}, line 1")
    prepared(path=jsonl(path, [pair(chosen=" grey")]))
    for tokenizer in (make_tokenizer(CHATML), make_tokenizer(LLAMA3), make_tokenizer(adds="<s> $A")):
        prepared(path=path, tokenizer=tokenizer)
    prepared(path=path, max_tokens=50)
    assert len(builds) == 6


def test_the_cache_is_keyed_by_the_code_in_every_subfolder(tmp_path, monkeypatch, builds):
    prepared([pair()])
    for module in ("", "io/csv_rows.py", "formats/layouts.py", "tokenization/encoder.py", "audit/row_checks.py"):
        copy = shutil.copytree(Path(preparing.__file__).parent, tmp_path / f"copy-{module[:2]}")
        if module:
            (copy / module).write_text((copy / module).read_text() + "# changed")
        monkeypatch.setattr(preparing, "_PACKAGE", copy)
        prepared([pair()])
    assert len(builds) == 5  # the unchanged copy finds the first build


def test_a_damaged_cache_is_built_again_and_a_failed_build_leaves_nothing(own_cache):
    expected = plain(prepared([pair()])[0])
    next(own_cache.rglob("tokens")).write_bytes(b"")
    assert plain(prepared([pair()])[0]) == expected
    with pytest.raises(InputError, match="row 2: field `chosen`"):
        prepared([pair(), pair(chosen=None)])
    assert len(list(own_cache.rglob("tokens"))) == 1


def test_a_cache_that_cannot_be_written_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PREFTUNE_CACHE", str(tmp_path / "file"))
    with pytest.raises(InputError, match="set PREFTUNE_CACHE"):
        prepared([pair()])


def test_of_several_callers_one_does_the_work(builds):
    rows = [pair(f"Row {index}") for index in range(600)]
    with ThreadPoolExecutor(3) as pool:
        corpora = list(pool.map(prepared, [rows] * 3, [make_tokenizer() for _ in range(3)]))
    assert len(builds) == 1
    assert [make_tokenizer().decode(corpus[599].prompt.tolist()) for corpus in corpora] == ["Row 599"] * 3


def test_reading_text_imports_no_heavy_library(tmp_path):
    code = "import sys, preftune; preftune.check(data=sys.argv[1]); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code, jsonl(tmp_path / "a.jsonl", [pair()])], text=True)
    assert "preftune.data.checking" in imported.split()
    assert {"torch", "transformers", "datasets", "pandas", "pyarrow"}.isdisjoint(imported.split())
