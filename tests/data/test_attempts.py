"""Agents' logs: one attempt a row, in any order and in each API's shape."""

import json
import shlex
import tracemalloc

import pytest
from data.tokenization.test_rendering import with_template
from data_helpers import CHATML, assistant, jsonl, make_tokenizer, plain, prepared, system, texts, user

import preftune
from preftune import InputError
from preftune.data import split_holdout

COLUMNS = {"group": "task", "reward": "score"}
TOKENIZER = make_tokenizer(CHATML)
SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}}}
CALLED = '<call>{"name": "look", "arguments": {"at": "sky"}}<end>\n'


def call(said=None, **extras):
    function = {"name": "look", "arguments": '{"at": "sky"}'}
    return assistant(said, tool_calls=[{"id": "c1", "type": "function", "function": function}], **extras)


def result(content="grey"):
    return {"role": "tool", "tool_call_id": "c1", "name": "look", "content": content}


def attempt(task, score, *turns, asked=None):
    turns = [assistant(turn) if isinstance(turn, str) else turn for turn in turns or [f"{score}"]]
    return {"task": task, "score": score, "messages": [user(asked or f"Task {task}"), *turns]}


def logs(rows=None, tokenizer=TOKENIZER, **settings):
    return prepared(rows, tokenizer, **{"columns": COLUMNS} | settings)


def rewards(corpus):
    return [[answer.reward for answer in example.answers] for example in corpus]


def test_a_tasks_attempts_are_ranked_wherever_they_stand(tmp_path):
    rows = [
        attempt(7, 0.5, call("Let me see."), result(), "blue"),
        attempt("b", 1),
        attempt("7", 2, call(), result()),
        attempt("b", 0),
        attempt(7, -1, "green", user("Sure?")),
    ]
    corpus = logs(rows)
    scored = [f"Let me see.{CALLED}blue<end>\n", CALLED, "green<end>\n"]
    assert texts(corpus[0], TOKENIZER) == ["<turn>user\nTask 7<end>\n<turn>assistant\n", *scored]
    assert [[answer.rank for answer in example.answers] for example in corpus] == [[1, 0, 2], [0, 1]]
    assert corpus.counts == {"read": 5, "kept": 2, "merged": 3, "dropped": 0, "cut": 0}
    for number, row in enumerate(rows):
        (tmp_path / f"{number}.json").write_text(json.dumps(row, indent=2))
    assert logs(path=tmp_path).fingerprint == corpus.fingerprint
    assert logs(rows, columns={"reward": "score"}).fingerprint == corpus.fingerprint
    assert plain(prepared([corpus.canonical(0)], TOKENIZER)[0]) == plain(corpus[0])
    (tmp_path / "crashed.json").write_text(json.dumps({"task": 7, "messages": rows[0]["messages"]}))
    with pytest.raises(InputError, match=r"crashed.json, line 1: field `score`: it is missing"):
        logs(path=tmp_path)
    assert logs(path=tmp_path, invalid="drop").fingerprint == corpus.fingerprint


def test_each_apis_shape_gives_the_same_tokens():
    tokenizer = make_tokenizer(
        CHATML.replace("(m.content or '')", "(m.name or '') + (m.reasoning_content or '') + m.content")
    )
    tool = {"name": "look", "description": "Looks."}
    chat = {
        "messages": [
            system("Be brief."),
            user("Sky?"),
            call("Hm.", reasoning_content="Why?"),
            result(),
            assistant("blue"),
        ],
        "tools": [{"type": "function", "function": tool | {"parameters": SCHEMA}}],
    }
    blocks = [
        {"type": "thinking", "thinking": "Why?", "signature": "abc"},
        {"type": "redacted_thinking", "data": "abc"},
        {"type": "text", "text": "Hm."},
        {
            "type": "tool_use",
            "id": "c1",
            "name": "look",
            "input": {"at": "sky"},
            "cache_control": {"type": "ephemeral"},
        },
    ]
    answered = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "grey"}]}
    anthropic = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [user("Sky?"), assistant(blocks), user([answered]), assistant([{"type": "text", "text": "blue"}])],
        "tools": [tool | {"input_schema": SCHEMA}],
    }
    responses = {
        "instructions": "Be brief.",
        "input": [
            user([{"type": "input_text", "text": "Sky?"}]),
            {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Why?"}]},
            assistant([{"type": "output_text", "text": "Hm."}], type="message", status="completed"),
            {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "look", "arguments": '{"at": "sky"}'},
            {"type": "function_call_output", "call_id": "c1", "output": "grey"},
        ],
        "output": [{"type": "reasoning", "summary": []}, assistant([{"type": "output_text", "text": "blue"}])],
        "tools": [{"type": "function"} | tool | {"parameters": SCHEMA}],
    }
    rows = [row | {"task": 1, "score": True} for row in (chat, anthropic, responses)]
    corpus = logs(rows, tokenizer, attempts="labelled")
    assert texts(corpus[0], tokenizer)[1] == f"Why?Hm.{CALLED}blue<end>\n"
    assert plain(corpus[0]) == plain(corpus[1]) == plain(corpus[2])


def test_a_stored_run_scores_from_the_last_user_message_that_the_attempts_share():
    history = ["Hello", user("Sky?")]
    rows = [attempt(1, 1, *history, "blue"), attempt(1, 0, *history, "green")]
    rows += [attempt(2, 1, *history, "Which?", user("Ours"), "blue"), attempt(2, 0, *history, "green")]
    corpus = logs(rows, version=2)
    assert [texts(example, TOKENIZER)[1] for example in corpus] == ["blue<end>\n", "Which?<end>\nblue<end>\n"]
    assert corpus.audit.totals == {"parted_early": 1}
    assert texts(logs(rows[2:3], attempts="good", version=2)[0], TOKENIZER)[1] == "blue<end>\n"
    assert logs(WORDED, version=2, attempts="labelled").audit.totals["other_prompt"] == 3


WORDED = [
    attempt(1, score, call(), result(), answer, user("Thanks"), "Bye", asked=opening)
    for opening, score, answer in [("The sky, please", 1, "blue"), ("The sky", 0, "green"), ("Look up", 0.5, "grey")]
]


@pytest.mark.parametrize("use", ["good", "labelled", "ranked"])
def test_every_turn_of_an_attempt_is_scored(use):
    assert texts(logs(WORDED, attempts=use)[0], TOKENIZER)[1] == f"{CALLED}blue<end>\nBye<end>\n"


def test_the_turns_before_the_first_user_message_are_scored():
    row = {"task": 1, "score": 1, "messages": [system("Fix it"), assistant("ls"), user("a.py"), assistant("Done")]}
    assert texts(logs([row], attempts="good")[0], TOKENIZER)[1] == "Done<end>\nls<end>\n"


def scored_in_context(example, answer):
    """Each scored token, with all the tokens before it."""
    found = []
    for sequence, own in answer.sequences(example.prompt):
        for index in range(own.start, own.stop):
            if answer.scored is None or answer.scored[index]:
                found.append(sequence[: len(sequence) - own.stop + index + 1].tolist())
    return found


@pytest.mark.parametrize("name", ["chatml", "qwen3_6", "gptoss"])
def test_attempts_whose_users_differ_are_ranked_and_each_is_scored_after_its_own_words(name):
    tokenizer = with_template(name)
    corpus, apart = logs(WORDED, tokenizer), logs(WORDED, tokenizer, attempts="labelled")
    (task,) = corpus
    assert [answer.rank for answer in task.answers] == [0, 2, 1]
    assert task.prompt.tolist() == apart[1].prompt.tolist()  # a whole prompt, which can be sampled from
    for answer, alone in zip(task.answers, apart, strict=True):
        assert scored_in_context(task, answer) == scored_in_context(alone, alone.answers[0])
    dumped = corpus.canonical(0)
    as_text = {"prompt": dumped["prompt"]} | {
        "answers": [
            {key: one[key] for key in one.keys() - {"token_ids", "scored", "branches"}} for one in dumped["answers"]
        ]
    }
    for row in (dumped, as_text):
        assert prepared([row], tokenizer).fingerprint == corpus.fingerprint


def test_check_shows_an_attempts_own_prompt():
    found = preftune.check(data={"path": WORDED, "columns": COLUMNS}, tokenizer=TOKENIZER)
    pieces = [piece["text"] for piece in found["sample"]["answers"][0]["pieces"]]
    assert pieces[:3] == ["[this attempt's prompt ends in:]", ", please<end>\n<turn>assistant\n", CALLED]


MIXED = [attempt(task, score) for task, scores in enumerate([(1, 2, 9), (9, 9), (5, 5), (1,)]) for score in scores]


@pytest.mark.parametrize(
    ("settings", "kept", "dropped"),
    [
        ({}, [(1, None), (2, None), (9, None)], {"tied": 4, "one_attempt": 1}),
        ({"attempts": "labelled"}, [(1, False), (2, False), *[(9, True)] * 3, (1, False)], {"tied": 2}),
        ({"attempts": "good"}, [(9, None)] * 3, {"tied": 2, "not_good": 3}),
        ({"attempts": "good", "min_reward": 5}, [(9, None)] * 3 + [(5, None)] * 2, {"not_good": 3}),
    ],
)
def test_ties_and_lone_attempts_are_used_where_they_can_be_and_counted(settings, kept, dropped):
    corpus = logs(MIXED, **settings)
    assert [(answer.reward, answer.label) for example in corpus for answer in example.answers] == kept
    assert {key[8:]: count for key, count in corpus.counts.items() if key.startswith("dropped_")} == dropped


@pytest.mark.parametrize("flags", [(True, False), ("Passed", "FAILED"), ("1", "0"), (1, -1), ("yes", "no")])
def test_a_success_flag_is_a_label(flags):
    rows = [attempt(task, flag) for task, flag in enumerate([*flags, None])]
    corpus = logs(rows, attempts="labelled")
    assert ([one.answers[0].label for one in corpus], corpus.counts["dropped_unvoted"]) == ([True, False], 1)


def test_the_holdout_never_splits_a_task_whose_prompts_differ():
    rows = [attempt(n // 4, n % 2) | {"system": f"It is {n // 2} o'clock"} for n in range(40)]
    assert logs(rows).audit.totals == {"other_prompt": 20}
    for use in ("ranked", "labelled"):
        for seed in range(4):
            sides = split_holdout(logs(rows, attempts=use), 0.3, seed)
            tasks = [{(int(example.source.split()[-1]) - 1) // 4 for example in side} for side in sides]
            assert (len(tasks[0]), len(tasks[1])) == (7, 3)
    with pytest.raises(InputError, match=r"no usable rows.*have other system messages.*kto and sft"):
        logs(rows[1:3])


def test_a_faulty_attempt_is_named_and_leaves_the_others():
    rows = [attempt(1, 0), attempt(1, 1, "long " * 99), attempt(1, 2), attempt(1, 3, assistant("a", thinking="b"))]
    with pytest.raises(InputError, match=r"row 4: an answer has a thought"):
        logs(rows)
    with pytest.raises(InputError, match=r"row 2: it has [\d,]+ tokens"):
        logs(rows[:3], max_tokens=99)
    corpus = logs(rows, max_tokens=99, overlong="drop", invalid="drop")
    assert [(answer.reward, answer.rank) for answer in corpus[0].answers] == [(0, 1), (2, 0)]
    assert (corpus.counts["merged"], corpus.counts["dropped"], len(corpus.canonical(0)["answers"])) == (1, 2, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"score": "so-so"}, "row 2: field `score`: expected a number"),
        ({"task": " "}, "row 2: field `task`: it is blank"),
        ({"weight": 2}, "row 2: field `weight`: it differs"),
        ({"messages": [user("a"), {"type": "web_search_call"}]}, "row 2: .*the type 'web_search_call'"),
    ],
)
def test_a_bad_attempt_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        logs([attempt(1, 1), attempt(1, 0) | change])


@pytest.mark.parametrize(
    "settings", [{"columns": {"group": "task"}}, {"min_reward": 1}, {"columns": COLUMNS, "min_reward": 1}]
)
def test_a_setting_without_effect_is_refused(settings):
    with pytest.raises(InputError, match=r"data.columns.reward|no effect"):
        preftune.check(data={"path": MIXED} | settings)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (
            lambda n, chat: {"id": n, "task_id": n // 2, "messages": chat, "reward": n / 4},
            "group=task_id reward=reward",
        ),
        (
            lambda n, chat: {"instance_id": n // 2, "messages": chat, "resolved": n % 2 > 0},
            "group=instance_id reward=resolved",
        ),
        (
            lambda n, chat: {"traj": chat, "info": {"task": n // 2, "score": n}},
            "messages=traj group=info.task reward=info.score",
        ),
    ],
)
def test_the_audit_suggests_the_columns(command, tmp_path, shape, settings):
    path = jsonl(
        tmp_path / "a.jsonl", [shape(n, attempt(n // 2, 0, call(f"{n}"), result())["messages"]) for n in range(4)]
    )
    settings = [f"data.columns.{setting}" for setting in settings.split()]
    assert shlex.join(settings) in " ".join("".join(command("check", "--data", path)[1:]).split())
    status, shown, _ = command("check", "--data", path, *settings)
    assert status == 0
    assert "4 rows read, 2 kept, 2 merged" in shown


def test_check_shows_what_is_scored_as_the_objective_reads_it():
    rows = [attempt(1, True, call(), result(), "blue"), attempt(1, False)]
    found = preftune.check(data={"path": rows, "columns": COLUMNS}, tokenizer=TOKENIZER, objective="kto")
    assert found["labels"] == {"desirable": 1, "undesirable": 1}
    pieces = [(piece["text"], piece["scored"]) for piece in found["sample"]["answers"][0]["pieces"]]
    assert pieces == [(CALLED, True), ("<turn>tool\ngrey<end>\n<turn>assistant\n", False), ("blue<end>\n", True)]


@pytest.mark.parametrize("label", [{}, {"label": False}])
def test_a_conversation_without_a_reward_may_end_on_a_result_and_its_calls_are_scored(label):
    rows = [{"messages": [user("Sky?"), call(), result(), call("Again."), result()]} | label]
    assert texts(prepared(rows, TOKENIZER)[0], TOKENIZER)[1] == f"{CALLED}Again.{CALLED}"


def test_grouping_keeps_no_text_in_memory(tmp_path):
    from preftune.data import DataConfig
    from preftune.data.formats.records import RawAnswer, Record
    from preftune.data.grouping import group_attempts

    records = (((0, n), Record([user(f"{n % 100}")], [RawAnswer(f"{n}" * 20_000, reward=n)])) for n in range(400))
    tracemalloc.start()
    try:
        assert sum(1 for _ in group_attempts(records, DataConfig(columns=COLUMNS), tmp_path)) == 100
        assert tracemalloc.get_traced_memory()[1] < 2e6  # of 22 MB
    finally:
        tracemalloc.stop()
