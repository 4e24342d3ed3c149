import io
import json

import pytest
from data_helpers import CHATML, assistant, id_pair, jsonl, make_tokenizer, pair, plain, prepared, user
from rich.console import Console

import preftune
from preftune.core.errors import InputError
from preftune.data import DataConfig, announce, audit_lines, check, render_check


def checked(rows=None, tokenizer=None, validation=None, dump=None, **settings):
    result = check(DataConfig(**settings), tokenizer, context=None, rows=rows, validation=validation, dump=dump)
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    return result


def found(result):
    return {kind: [row["row"] for row in finding["rows"]] for kind, finding in result["findings"].items()}


def drawn(result):
    console = Console(file=io.StringIO(), width=120)
    render_check(result, console)
    return console.file.getvalue()


FAULTY = [
    pair("a"),
    pair("b", rejected=None),
    pair("c", "same", "same"),
    pair("d", " ", "x"),
    pair("a"),
    pair("e", " x", " y"),
    pair("e", " y", " x"),
    pair("f", " blue" * 40),
    pair("g", 7),
    pair("h", chosen_reward=1, rejected_reward=2),
]


@pytest.mark.parametrize("has_model", [True, False])
def test_every_faulty_row_is_listed(has_model):
    result = checked(FAULTY, make_tokenizer() if has_model else None, max_tokens=20)
    assert found(result) == {
        "malformed": [2, 9],
        "identical": [3],
        "blank": [4],
        "duplicate": [5],
        "contradictory": [6, 7],
        "repeated_prompt": [5, 7],
        "reward_disagrees": [10],
        **({"overlong": [8]} if has_model else {}),
    }
    assert (result["ok"], result["unit"]) == (False, "tokens" if has_model else "characters")
    assert "row 9: field `chosen`: expected text" in drawn(result)
    assert "Training would stop. the data, row 2" in drawn(result)


def test_ok_follows_the_policy():
    too_long = checked(FAULTY, make_tokenizer(), max_tokens=20, invalid="drop")
    assert not too_long["ok"]
    assert [error.partition(":")[0] for error in too_long["errors"]] == ["the data, row 8"]
    assert checked(FAULTY, make_tokenizer(), max_tokens=20, invalid="drop", overlong="drop")["ok"]
    assert "no usable rows" in drawn(checked([FAULTY[2]]))


def test_a_column_that_is_left_out_of_the_prompt_is_named():
    (warning,) = checked([pair("Who wrote it?", context="A passage.", question="Who wrote it?", input="")])["warnings"]
    assert "`context` is not part of the prompt" in warning


def test_length_bias():
    result = checked([id_pair([index], [5] * (3 if index else 1), [6, 6]) for index in range(10)])
    assert result["length_bias"]["chosen_longer_share"] == 0.9
    assert "the chosen answer is longer in 90% of 10 pairs" in result["warnings"][0]
    assert result["lengths"]["chosen"] == {"min": 1, "median": 3, "p90": 3, "p99": 3, "max": 3}


def test_ranked_lists_count_each_ordered_pair():
    result = checked([{"prompt": "q", "completions": ["a", "bbb", "cc", "a"], "scores": [0, 2, 2, 1]}])
    assert (result["length_bias"]["pairs"], result["length_bias"]["chosen_longer"]) == (5, 4)
    assert found(result) == {"repeated_answer": [1], "partly_tied": [1]}


def test_label_balance_and_contradicting_labels():
    rows = [{"prompt": str(index), "completion": "x", "label": index < 2} for index in range(11)]
    result = checked([*rows, {**rows[0], "label": False}])
    assert result["labels"] == {"desirable": 2, "undesirable": 10}
    assert "objective.desirable_weight between 5 and 6.67" in result["warnings"][0]
    assert found(result)["contradictory"] == [1, 12]


def test_tokens_that_sharing_saves():
    sharing = checked([id_pair(range(100), [1] * 10, [2] * 20)])["sharing"]
    assert (sharing["separate"], sharing["shared"]) == (230, 128)


def test_a_system_prompt_that_the_rows_share_is_reported():
    rows = [id_pair([*range(50), 60 + row, 1], [1], [2]) for row in range(9)] + [id_pair([7, 7], [1], [2])]
    assert checked(rows)["sharing"]["prefix"] == 50
    assert checked(rows[:1])["sharing"]["prefix"] == 0


def test_validation_data_is_checked_too(tmp_path):
    path = jsonl(tmp_path / "val.jsonl", [pair("new"), pair("a", " x"), pair(chosen=None)])
    result = checked([pair("a"), pair("b")], validation=DataConfig(path=path))
    assert (result["shared_prompts"], result["ok"]) == (1, False)
    assert f"the first at {path}, line 2" in drawn(result)
    assert "line 3: field `chosen`" in drawn(result)


def test_the_sample_marks_what_is_scored_and_shows_text_as_text():
    row = pair([user("[bold]\x1b[2J:smile:")], [assistant("a"), user("b"), assistant("c")], "d", **{"[red]": 1})
    shown = drawn(checked([row], make_tokenizer(CHATML)))
    assert "⟦a<end>↵⟧<turn>user↵b<end>↵<turn>assistant↵⟦c<end>↵⟧" in shown
    assert r"[bold]\x1b[2J:smile:" in shown
    assert "columns not read: [red]" in shown


@pytest.mark.parametrize("has_model", [True, False])
def test_the_dump_reads_back(tmp_path, has_model):
    tokenizer, dump = make_tokenizer(CHATML), tmp_path / "new" / "dump.jsonl"
    rows = [pair(weight=2), pair([user("a\u2028")], [assistant("b"), user("c"), assistant("d", name="e")])]
    assert checked(rows, tokenizer if has_model else None, dump=dump)["dump"]["examples"] == 2
    assert ("prompt_ids" in dump.read_text(encoding="utf-8")) == has_model
    assert list(map(plain, prepared(path=dump, tokenizer=tokenizer))) == list(map(plain, prepared(rows, tokenizer)))


def test_the_dump_never_replaces_its_input(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [pair()])
    (tmp_path / "link.jsonl").symlink_to(path)
    with pytest.raises(InputError, match="the data that is being checked"):
        checked(path=tmp_path / "link.jsonl", dump=path)
    assert json.loads(path.read_text()) == pair()


def test_a_run_is_told_the_same_from_the_cache(caplog):
    said = []
    for _ in range(2):
        caplog.clear()
        announce(prepared(FAULTY, make_tokenizer(CHATML), invalid="drop"), "data")
        said.append(caplog.text)
    assert said[0] == said[1]
    assert "10 rows read, 7 kept, 3 dropped; layout `pairs`" in said[0]
    assert "put into the chat template" in said[0]
    assert "dropped 2 rows with an error: the data, rows 2, 9" in said[0]
    assert "dropped 1 row with identical answers: the data, row 3" in said[0]


def test_the_lines_for_a_report_include_notes():
    lines = audit_lines(prepared(FAULTY, invalid="drop").audit)
    assert lines[0] == "10 rows read, 7 kept, 3 dropped"
    assert "kept 2 rows repeating an earlier prompt: the data, rows 5, 7" in lines


PUBLIC = {
    "hh-harmless-test.jsonl.gz": {
        "blank": [87, 517, 926, 1104],
        "marker_in_answer": [1255, 1689, 1951, 1953, 2037],
        "repeated_role": [668, 764, 1320, 1850],
        "prefix": [87, 517, 926, 1104, 1610],
        "repeated_prompt": 2,
        "multi_turn": 1650,
        "kept": 2312,
    },
    "finegrained-qa-pairs.jsonl.gz": {"kept": 2616, "prompts": 488},
    "finegrained-qa-ranked.jsonl.gz": {
        "tied": [182, 243, 284, 294, 309, 313, 323, 328, 341, 395, 426, 447],
        "partly_tied": 186 - 12,
    },
    "sharegpt-dpo.json": {"kept": 300, "with_system": 80, "multi_turn": 106, "repeated_prompt": 5},
    "sharegpt-kto.json": {"desirable": 150, "undesirable": 150, "multi_turn": 77, "repeated_prompt": 3},
    "openai-dpo.jsonl": {"kept": 284, "rejected_longer": 232},
    "polite-pairs.json": {"identical": [123, 227, 401, 567, 629, 677], "repeated_prompt": 25},
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_oddities_of_public_data_are_found(shared, name):
    result = checked(path=shared / "data" / name)
    facts = {"ok": result["ok"], "prompts": result["prompts"]}
    for part in ("counts", "conversations", "labels", "length_bias"):
        facts |= result.get(part, {})
    for kind, rows in found(result).items():
        facts[kind] = rows if isinstance(PUBLIC[name].get(kind), list) else len(rows)
    expected = {"ok": True, **PUBLIC[name]}
    assert {key: facts.get(key) for key in expected} == expected


def test_public_data_of_no_known_layout_gets_its_keys_listed(shared):
    with pytest.raises(InputError, match=r"no known layout fits.*`question`, `passages`, `gold`, `prediction 1`"):
        checked(path=shared / "data/finegrained-qa-dev.json.gz")


PROMPT_FILES = {
    "a.jsonl": '{"prompt": "Why?", "answer": "4"}\n{"prompt": "How?", "answer": "5"}\n',
    "chats.jsonl": "".join(f'{{"messages": [{{"role": "user", "content": "{q}"}}]}}\n' for q in ("Why?", "How?")),
    "a.json": '["Why?", "How?"]',
    "a.txt": "Why?\nHow?\n",
}


@pytest.mark.parametrize("name", PROMPT_FILES)
def test_prompts_alone_lead_to_a_judge(command, here, name):
    (here / name).write_text(PROMPT_FILES[name])
    for extra in ([], ["--judge", "rewards:right", "--model", "m"]):
        status, shown, _ = command("check", "--data", name, *extra)
        assert status == 0
        assert "2 rows read, 2 kept" in shown
        assert "by `preftune train` with a judge or a teacher" in shown
    status, _, error = command("train", "--model", "m", "--data", name, "--out", "run")
    assert status == 2
    assert "pass --judge" in " ".join(error.split())


def test_with_a_judge_every_bad_prompt_is_listed():
    found = preftune.check(data=[{"prompt": "Why?", "answer": 4}, {"prompt": 1}, {"prompt": 2}], judge=len)
    assert (found["ok"], found["findings"]["malformed"]["count"]) == (False, 2)
    assert (found["sample"]["prompt"], found["sample"]["columns"]) == ("Why?", ["prompt", "answer"])
