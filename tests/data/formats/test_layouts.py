import json

import pytest
from data_helpers import assistant, jsonl, pair, read, system, user

from preftune.core.errors import InputError
from preftune.core.section import parse_section
from preftune.data import DataConfig, check
from preftune.data.formats.layouts import LAYOUTS

Q, GOOD, BAD = "Which way is north?", "Up the map.", "Down it."
TURN = [user(Q)]
RANKED = [{"text": GOOD, "rank": 0}, {"text": BAD, "rank": 1}]
SWAPPED = RANKED[::-1]
WHOLE = {"good": [*TURN, assistant(GOOD)], "bad": [*TURN, assistant(BAD)]}
HH = f"\n\nHuman: {Q}\n\nAssistant:"


def rewarded(answers, *rewards):
    return [{**answer, "reward": reward} for answer, reward in zip(answers, rewards, strict=True)]


def rated(text, *ratings):
    return {"response": text, "annotations": {f"aspect {i}": {"Rating": r} for i, r in enumerate(ratings)}}


CASES = [
    ("pairs", pair(Q, GOOD, BAD), Q, RANKED),
    ("pairs", pair(Q, GOOD, BAD, system=""), TURN, RANKED),
    ("pairs", pair(Q, GOOD, BAD, system=None), Q, RANKED),
    (
        "pairs",
        {"question": Q, "system": "Hi", "chosen": GOOD, "rejected": BAD},
        [system("Hi"), *TURN],
        RANKED,
    ),
    ("pairs", {"instruction": "a", "input": "b", "chosen": GOOD, "rejected": BAD}, [user("a\nb")], RANKED),
    (
        "pairs",
        {"instruction": Q, "history": [["a", "b"]], "output": "x", "chosen": GOOD, "rejected": BAD},
        [user("a"), assistant("b"), *TURN],
        RANKED,
    ),
    ("pairs", pair(TURN, [assistant(GOOD)], assistant(BAD)), TURN, RANKED),
    ("pairs", pair(TURN, WHOLE["good"], WHOLE["bad"]), TURN, RANKED),
    ("pairs", pair(json.dumps(TURN), json.dumps([assistant(GOOD)]), BAD), TURN, RANKED),
    (
        "pairs",
        pair("a copy", WHOLE["good"], WHOLE["bad"], messages=WHOLE["good"], score_chosen=1, score_rejected="2"),
        TURN,
        rewarded(RANKED, 1, 2),
    ),
    (
        "pairs",
        {
            "conversations": [{"from": "human", "value": Q}],
            "chosen": {"from": "gpt", "value": GOOD},
            "rejected": BAD,
        },
        TURN,
        RANKED,
    ),
    ("hh", {"chosen": f"{HH} {GOOD}", "rejected": f"{HH} {BAD}"}, TURN, RANKED),
    (
        "hh",
        {"chosen": f"{HH} ", "rejected": f"{HH} a\n\nAssistant: b"},
        TURN,
        [{"text": "", "rank": 0}, {"text": "a\n\nAssistant: b", "rank": 1}],
    ),
    (
        "implicit-text",
        {"chosen": "North is up", "rejected": "North is down", "id": "r1"},
        "North is",
        [{"text": " up", "rank": 0}, {"text": " down", "rank": 1}],
    ),
    ("response-pairs", {"prompt": Q, "chosen_response": GOOD, "rejected_response": BAD}, Q, RANKED),
    ("swift", {"messages": WHOLE["good"], "rejected_response": BAD}, TURN, RANKED),
    ("swift-conversations", {"messages": WHOLE["good"], "rejected_messages": WHOLE["bad"]}, TURN, RANKED),
    (
        "conversation-pairs",
        {"chosen_messages": WHOLE["good"], "rejected_messages": WHOLE["bad"]},
        TURN,
        RANKED,
    ),
    (
        "openai",
        {"input": {"messages": TURN}, "preferred_output": [assistant(GOOD)], "non_preferred_output": BAD},
        TURN,
        RANKED,
    ),
    (
        "shp",
        {"history": Q, "human_ref_A": BAD, "human_ref_B": GOOD, "labels": 0, "score_A": 1, "score_B": 9},
        TURN,
        rewarded(SWAPPED, 1, 9),
    ),
    (
        "pku-saferlhf",
        {"prompt": Q, "response_0": BAD, "response_1": GOOD, "better_response_id": 1},
        TURN,
        SWAPPED,
    ),
    (
        "helpsteer2-preference",
        {
            "prompt": f"a\n<extra_id_1>Assistant\nb\n<extra_id_1>User\n{Q}",
            "response_1": GOOD,
            "response_2": BAD,
            "preference_strength": -1,
        },
        [user("a"), assistant("b"), *TURN],
        RANKED,
    ),
    (
        "helpsteer3",
        {"context": TURN, "response1": BAD, "response2": GOOD, "overall_preference": 2},
        TURN,
        SWAPPED,
    ),
    (
        "nectar",
        {"prompt": f"{HH} ", "answers": [{"answer": BAD, "rank": 7.0}, {"answer": GOOD, "rank": 1.0}]},
        TURN,
        SWAPPED,
    ),
    (
        "nemo-rl",
        {"context": TURN, "completions": [{"rank": 1, "completion": BAD}, {"rank": 0, "completion": GOOD}]},
        TURN,
        SWAPPED,
    ),
    (
        "ultrafeedback",
        {"instruction": Q, "completions": [rated(GOOD, "5", "N/A", "4"), rated(BAD, "1", "2")]},
        TURN,
        rewarded(RANKED, 4.5, 1.5),
    ),
    ("scored", {"prompt": Q, "completions": [BAD, GOOD], "scores": ["9", 10]}, Q, rewarded(SWAPPED, 9, 10)),
    ("labelled", {"prompt": Q, "completion": BAD, "label": "False"}, Q, [{"text": BAD, "label": False}]),
    ("labelled", {"messages": WHOLE["good"], "label": 1}, TURN, [{"text": GOOD, "label": True}]),
    ("labelled", {"instruction": Q, "output": GOOD, "kto_tag": "yes"}, TURN, [{"text": GOOD, "label": True}]),
    (
        "labelled",
        {"completion": WHOLE["bad"], "prompt": Q, "label": 0},
        TURN,
        [{"text": BAD, "label": False}],
    ),
    (
        "labelled",
        {"prompt": Q, "response": BAD, "preference": "rejected"},
        Q,
        [{"text": BAD, "label": False}],
    ),
    ("single", {"prompt": Q, "completion": GOOD}, Q, [{"text": GOOD}]),
    ("single", {"messages": WHOLE["good"]}, TURN, [{"text": GOOD}]),
    (
        "canonical",
        {"prompt": Q, "answers": [{"text": BAD, "rank": 5}, {"text": GOOD, "rank": 2}]},
        Q,
        SWAPPED,
    ),
]


@pytest.mark.parametrize(("layout", "row", "prompt", "answers"), CASES, ids=[case[0] for case in CASES])
def test_layout_is_detected_and_read(layout, row, prompt, answers):
    expected = [{"prompt": prompt, "answers": answers}]
    assert read([row]) == expected
    assert check(DataConfig(), None, context=None, rows=[row])["sources"][0]["layout"] == layout
    assert read([row], format=layout) == expected
    assert read([{key.upper(): value for key, value in row.items()}]) == expected
    assert read(expected) == expected


def test_public_samples_read_as_expected(shared):
    expected = json.loads((shared / "formats/expected.json").read_text(encoding="utf-8"))
    assert len(expected) > 40
    assert {name: read(path=shared / "formats" / name) for name in expected} == expected
    assert {name: read(records) for name, records in expected.items()} == expected


def test_rated_rows_merge_by_prompt_even_when_apart():
    rows = [
        {"prompt": prompt, "response": response, "helpfulness": score, "verbosity": 4 - score}
        for prompt, response, score in [(Q, BAD, 1), ("other", "x", 3), (Q, GOOD, 4)]
    ]
    assert read(rows)[0] == {"prompt": TURN, "answers": rewarded(SWAPPED, 1, 4)}


def test_token_ids_under_any_of_their_names():
    expected = {
        "prompt_ids": [0, 5],
        "answers": [{"token_ids": [6], "rank": 0}, {"token_ids": [0], "rank": 1}],
    }
    for ending in ("", "_ids", "_input_ids"):
        assert read([{f"prompt{ending}": [0, 5], f"chosen{ending}": [6], f"rejected{ending}": [0]}]) == [expected]


def test_shifted_targets_with_padding_and_an_earlier_scored_turn():
    row = {
        "chosen_input_ids": [1, 5, 6, 7, 8, 2, 0],
        "chosen_target_ids": [-100, 6, -100, 8, 2, -100, -100],
        "rejected_input_ids": [1, 5, 9],
        "rejected_target_ids": [-100, 9, 2],
        "reference_chosen_logps": -3.5,
    }
    chosen = {"token_ids": [6, 7, 8, 2], "scored": [True, False, True, True], "rank": 0, "ref_logp": -3.5}
    assert read([row]) == [{"prompt_ids": [1, 5], "answers": [chosen, {"token_ids": [9, 2], "rank": 1}]}]
    with pytest.raises(InputError, match=r"rejected_target_ids.*not the inputs shifted by one"):
        read([{**row, "rejected_target_ids": [-100, 5, 9]}])


def test_tool_calls_and_bare_schemas_take_one_form():
    call = {"name": "turn", "arguments": {"degrees": 90}}
    row = {
        "conversations": [
            {"from": "human", "value": Q},
            {"from": "function_call", "value": json.dumps(call)},
            {"from": "observation", "value": "done"},
        ],
        "chosen": assistant(None, tool_calls=[{"function": {"name": "turn", "arguments": '{"degrees": 90}'}}]),
        "rejected": assistant([{"type": "text", "text": "Down "}, {"type": "text", "value": "it."}]),
        "tools": '[{"name": "turn"}]',
    }
    calls = [{"type": "function", "function": call}]
    assert read([row]) == [
        {
            "prompt": [*TURN, assistant("", tool_calls=calls), {"role": "tool", "content": "done"}],
            "answers": [{"text": "", "tool_calls": calls, "rank": 0}, RANKED[1]],
            "tools": [{"type": "function", "function": {"name": "turn"}}],
        }
    ]


def test_columns_rename_reach_into_objects_and_beat_known_names():
    row = {
        "Ask Me": Q,
        "messages": [user("decoy")],
        "out": {"best": GOOD, "all": [GOOD, BAD]},
        "chosen": "decoy",
    }
    columns = {"prompt": "Ask Me", "chosen": "out.best", "rejected": "out.all.1"}
    assert read([row], columns=columns) == [{"prompt": Q, "answers": RANKED}]
    swap = {"chosen": "rejected", "rejected": "chosen"}
    assert read([pair(Q, BAD, GOOD)], columns=swap) == [{"prompt": Q, "answers": RANKED}]


def test_verdict_column_with_the_users_own_values():
    rows = [{"q": Q, "a": GOOD, "b": BAD, "won": verdict} for verdict in (" Left", 2.0, "same", "both bad")]
    columns = {"prompt": "q", "first": "a", "second": "b", "verdict": "won"}
    verdicts = {"first": "left", "second": 2, "tie": ["same", "both bad"]}
    ranks = [[a["rank"] for a in record["answers"]] for record in read(rows, columns=columns, verdicts=verdicts)]
    assert ranks == [[0, 1], [1, 0], [0, 0], [0, 0]]
    with pytest.raises(InputError, match=r"say what the verdicts mean .*' Left'"):
        read(rows, columns=columns)
    with pytest.raises(InputError, match="row 3: field `won`: 'same' is none of the verdicts"):
        read(rows, columns=columns, verdicts={"first": "left", "second": 2})


def test_the_other_verdict_of_a_known_layout():
    row = {
        "prompt": Q,
        "response_0": GOOD,
        "response_1": BAD,
        "better_response_id": 1,
        "safer_response_id": 0,
    }
    assert read([row], columns={"verdict": "safer_response_id"})[0]["answers"] == RANKED


def test_llama_factory_description_renames_columns_and_roles(tmp_path):
    def say(who, said):
        return {"who": who, "said": said}

    path = jsonl(tmp_path / "a.jsonl", [{"chat": [say("me", Q)], "yes": say("it", GOOD), "no": say("it", BAD)}])
    entry = {
        "file_name": "a.jsonl",
        "columns": {"messages": "chat", "chosen": "yes", "rejected": "no"},
        "tags": {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    assert read(path=path) == read(path=tmp_path) == [{"prompt": TURN, "answers": RANKED}]


@pytest.mark.parametrize("label", [2, -2, 0.8, [True], "maybe"])
def test_a_label_is_never_guessed(label):
    rows = [{"prompt": Q, "completion": GOOD, "label": value} for value in (True, label)]
    with pytest.raises(InputError, match="row 2: field `label`"):
        read(rows)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"a": 1, "b": 2}], "no known layout fits rows with the columns `a`, `b`"),
        ([{"prompt": Q, "chosen": GOOD}], "`rejected` is missing"),
        ([{"prompt": Q, "completions": ["a"], "labels": [True]}], "steps of one answer"),
        ([{"query": Q, "chosen": "A b", "rejected": "A c"}], "two ways.*columns.prompt=query.*implicit-text"),
        ([{"chosen": "An oak", "rejected": "A rose"}], "`prompt`: it is missing.*share no beginning"),
        ([{"chosen": "A b", "rejected": "A c"}, {"chosen": "a", "rejected": "b"}], "row 2.*share no beginning"),
        ([{"chosen": "A b", "rejected": "A c"}] * 2 + [pair()], "row 1: field `prompt`: it is missing"),
        ([pair(prompt=None, chosen="A b", rejected="A c")], "row 1: field `prompt`: it is null"),
        ([pair(), pair(rejected=None)], "row 2: field `rejected`: it is null"),
        ([{"Prompt": Q, "Chosen": 7, "Rejected": BAD}], "field `Chosen`: expected text, got 7"),
        ([{**pair(), "Chosen": "x"}], "`chosen` and `Chosen` could both be"),
        (
            [pair(), {"prompt": Q, "completion": GOOD, "label": True}],
            "row 2.*layout labelled and the file pairs",
        ),
        ([pair(), "text"], "row 2: a row must be an object"),
        ([pair([{"role": "narrator", "content": "x"}])], "unknown role 'narrator'"),
        ([pair([user([{"type": "audio"}])])], "type 'audio'; only text"),
        ([pair(videos=["a.mp4"])], "field `videos`: only text"),
        ([pair(weight=-1)], "field `weight`.*negative"),
        ([pair(chosen_reward="nan")], "field `chosen_reward`: expected a finite number"),
        ([pair(ref_chosen_logps=3)], "cannot be positive"),
        ([{"chosen": WHOLE["good"], "rejected": [user("x"), assistant(BAD)]}], "same user turn"),
        ([{"messages": WHOLE["good"], "chosen": GOOD, "rejected": BAD}], "prompt or the whole conversation"),
        ([{"messages": TURN, "label": 1}], "ends with a user turn"),
        ([{"prompt": Q, "completion": GOOD, "label": True, "kto_tag": False}], "disagree"),
        ([{"prompt": Q, "completions": ["a", "b"], "scores": [1]}], "1 scores for 2 completions"),
        ([{"prompt": Q, "completions": ["a"] * 300, "scores": [1] * 300}], "the limit is 256"),
        ([{"prompt_ids": [1], "chosen_ids": [-4], "rejected_ids": [2]}], "`chosen_ids`: -4 is not a token id"),
    ],
)
def test_faulty_rows_are_named(rows, message):
    with pytest.raises(InputError, match=message):
        read(rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": {"prompt": "promt"}}, "`promt`, which the rows lack. Did you mean prompt"),
        ({"columns": {"label": "id"}}, "has no field `label`"),
        ({"format": "scored"}, "needs the field `completions`"),
        ({"verdicts": {"first": 1, "second": 2}}, "has no verdict"),
    ],
)
def test_a_setting_that_does_not_apply_is_an_error(settings, message):
    with pytest.raises(InputError, match=message):
        read([pair(id=1)], **settings)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"format": "pair"}, "data.format: .*Did you mean pairs"),
        ({"columns": {"query": "prompt"}}, "write prompt: query"),
        ({"verdicts": {"first": 1, "second": "1.0"}}, "two meanings"),
    ],
)
def test_config_errors(values, message):
    with pytest.raises(InputError, match=message):
        parse_section(DataConfig, values, "data")


def test_config_round_trips(tmp_path):
    config = DataConfig(path=[tmp_path, "b"], verdicts={"first": True, "second": "1st", "tie": [0, 0.5]})
    assert DataConfig(**json.loads(json.dumps(config.model_dump(mode="json")))) == config


def test_the_manual_lists_every_layout_and_key(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/data.md").read_text(encoding="utf-8")
    names = [*LAYOUTS, *(f"data.{key}" for key in DataConfig.model_fields)]
    assert [name for name in names if f"`{name}`" not in manual] == []
