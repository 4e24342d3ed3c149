from contextlib import suppress
from unittest.mock import Mock

import datasets
import pytest
from data_helpers import (
    CHATML,
    GEMMA,
    LLAMA3,
    MISTRAL,
    QWEN3,
    TEMPLATES,
    assistant,
    make_tokenizer,
    pair,
    plain,
    prepared,
    system,
    texts,
    user,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from preftune.core.errors import InputError
from preftune.data import DataConfig, prepare

DIRECT = {"thinking": False}  # so that the generation prompt opens no thought, which an answer would have to close
CHAT = [user("The sea?"), assistant("blue"), user("The sky?")]


def assert_templates_own_ids(example, tokenizer, row, **options):
    for answer, side in zip(example.answers, ("chosen", "rejected"), strict=True):
        expected = tokenizer.apply_chat_template(row["prompt"] + row[side], return_dict=False, **options)
        assert [*example.prompt, *answer.tokens] == expected


@pytest.mark.parametrize(
    ("style", "chosen"),
    [
        ("chatml", "clear<end>\n"),
        ("llama3", "clear<end>"),
        ("gemma", "clear<end>\n"),
        ("mistral", " clear</s>"),
        ("qwen3", "clear<end>\n"),
    ],
)
def test_each_style_gives_the_templates_own_ids_and_one_begin_token(style, chosen):
    tokenizer = make_tokenizer(TEMPLATES[style], adds="<s> $A")
    row = pair(CHAT, [assistant("clear")], [assistant("green")], chat_template_kwargs=DIRECT)
    (example,) = prepared([row], tokenizer)
    assert_templates_own_ids(example, tokenizer, row)
    assert texts(example, tokenizer)[1] == chosen
    assert example.prompt.tolist().count(0) == ("bos_token" in TEMPLATES[style])


PIECES = st.sampled_from(["The", " sky", " ", "\n", "blue", ".", "<turn", "<think>", "</think>", "is"])
SAID = st.lists(PIECES, max_size=5).map("".join)


@settings(max_examples=60)
@given(st.sampled_from(sorted(TEMPLATES)), st.sampled_from(["bytes", "metaspace"]), st.tuples(*[SAID] * 5))
def test_any_chat_gives_the_templates_own_ids(style, spaces, said):
    tokenizer = make_tokenizer(TEMPLATES[style], spaces=spaces)
    prompt = [user(said[0]), assistant(said[1]), user(said[2])]
    row = pair(prompt, [assistant(said[3] + "a")], [assistant(said[4] + "b")], chat_template_kwargs=DIRECT)
    assert_templates_own_ids(prepared([row], tokenizer)[0], tokenizer, row)


@pytest.mark.parametrize("style", TEMPLATES)
def test_only_the_assistants_turns_of_a_longer_answer_are_scored(style):
    tokenizer = make_tokenizer(TEMPLATES[style])
    row = pair(
        CHAT, [assistant("grey"), user("Sure?"), assistant("clear")], [assistant("green")], chat_template_kwargs=DIRECT
    )
    (example,) = prepared([row], tokenizer)
    assert_templates_own_ids(example, tokenizer, row)
    turn = {"llama3": "{}<end>", "mistral": " {}</s>"}.get(style, "{}<end>\n").format
    assert texts(example, tokenizer)[1:] == [turn("grey") + turn("clear"), turn("green")]
    assert example.answers[1].scored is None


def test_every_turn_ends_as_it_did_while_it_was_the_last():
    tokenizer = make_tokenizer(
        "{% for m in messages %}<turn>{{ m.role }}<head>{{ m.content }}"
        "{{ '</s>' if loop.last and m.role == 'assistant' else '<end>' }}{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant<head>{% endif %}"
    )
    (example,) = prepared([pair(CHAT, [assistant("a"), user("b"), assistant("c")], "d")], tokenizer)
    assert texts(example, tokenizer)[1] == "a</s>c</s>"


def test_a_template_that_moves_the_system_message_does_not_make_the_question_an_answer():
    tokenizer = make_tokenizer(MISTRAL)
    row = pair([system("Be brief."), *CHAT], [assistant("clear")], [assistant("green")])
    corpus = prepared([row], tokenizer)
    opening = tokenizer.apply_chat_template(row["prompt"], tokenize=False, add_generation_prompt=True)
    assert "Be brief." in opening
    assert (texts(corpus[0], tokenizer), corpus.audit.totals) == ([opening, " clear</s>", " green</s>"], {})


def test_an_answer_with_a_thought_and_one_without_share_a_prompt():
    tokenizer = make_tokenizer(QWEN3)
    prompt = [user("a"), assistant("<think>\nold</think>\nb"), user("c")]
    row = pair(prompt, [assistant("<think>\nhm</think>\nblue")], [assistant("green")])
    corpus = prepared([row], tokenizer)
    shown = texts(corpus[0], tokenizer)
    assert shown[0].endswith("c<end>\n<turn>assistant\n<think>\n")
    assert shown[1:] == ["hm</think>\nblue<end>\n", "\n</think>\n\ngreen<end>\n"]
    assert corpus.audit.totals == {"lost_thought": 1, "kept_text": 1}


def test_template_options_of_a_row_reach_the_template():
    tokenizer = make_tokenizer(QWEN3)
    row = pair([user("a")], "<think>\nb</think>c", "<think>\nd</think>e")
    thinking, direct = prepared([row, {**row, "chat_template_kwargs": {"thinking": False}}], tokenizer)
    assert texts(thinking, tokenizer)[0] == texts(direct, tokenizer)[0] + "<think>\n"


def test_a_reward_model_reads_what_the_template_writes_and_a_loss_is_reported():
    thought = [assistant("<think>hm</think>grey"), user("Sure?"), assistant("clear")]
    call = assistant("", tool_calls=[{"name": "look", "arguments": {}}])
    rows = [pair(CHAT, "a", "b"), pair(CHAT, thought, "b"), pair(CHAT, call, "b", tools=[{"name": "look"}])]
    listed = prepare(DataConfig(), make_tokenizer(QWEN3), context=None, rows=rows, rewards=True).audit.listed
    assert [row for _, row, _ in listed["lost_text"]] == [2, 3]
    assert [row for _, row, _ in listed["lost_tools"]] == [3]


def test_tools_calls_and_results_equal_the_template_on_the_original_json():
    def row(name, argument):
        schema = {"name": name, "parameters": {"properties": {argument: {"type": "string"}}}}
        call = assistant(
            None, tool_calls=[{"type": "function", "function": {"name": name, "arguments": {argument: 1}}}]
        )
        result = {"role": "tool", "content": "42"}
        tools = [{"type": "function", "function": schema}]
        return pair([*CHAT, call, result], [call, result, assistant("done")], [assistant("no")], tools=tools)

    tokenizer, rows = make_tokenizer(CHATML), [row("f", "first"), row("g", "second")]
    corpus = prepared(rows, tokenizer)
    for example, original in zip(corpus, rows, strict=True):
        assert_templates_own_ids(example, tokenizer, original, tools=original["tools"])
    prompt, chosen, _ = texts(corpus[0], tokenizer)
    assert "second" not in prompt
    assert chosen == '<call>{"name": "f", "arguments": {"first": 1}}<end>\ndone<end>\n'


def test_a_row_that_the_template_refuses_is_malformed():
    rows = [pair(CHAT), pair([system("x"), user("y")])]
    with pytest.raises(InputError, match=r"row 2: the chat template refuses it \(turns must alternate"):
        prepared(rows, make_tokenizer(GEMMA))
    assert len(prepared(rows, make_tokenizer(GEMMA), invalid="drop")) == 1


def test_a_template_that_needs_a_system_turn_works_and_says_what_is_lost(caplog):
    tokenizer = make_tokenizer(
        "{% if messages[0].role != 'system' %}{{ raise_exception('no system') }}{% endif %}" + CHATML
    )
    assert texts(prepared([pair(system="Be brief.")], tokenizer)[0], tokenizer)[1] == " blue<end>\n"
    assert "refuses a plain question and answer (no system)" in caplog.text


def test_a_failure_outside_the_template_is_not_blamed_on_the_row(monkeypatch):
    tokenizer = make_tokenizer(CHATML)
    monkeypatch.setattr(tokenizer, "apply_chat_template", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        prepared([pair()], tokenizer, invalid="drop")


@pytest.mark.parametrize("adds", [None, "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("ending", ["", "</s>", "</s></s>"])
def test_plain_text_ends_in_exactly_one_end_token(adds, ending):
    tokenizer = make_tokenizer(adds=adds)
    bare, begun = prepared([pair(chosen=" blue" + ending), pair("<s>The sky is")], tokenizer)
    assert texts(bare, tokenizer) == ["<s>The sky is" if adds else "The sky is", " blue</s>", " green</s>"]
    assert texts(begun, tokenizer)[0] == "<s>The sky is"


def test_tokens_that_merge_across_the_boundary_belong_to_the_answer():
    tokenizer = make_tokenizer()
    (example,) = prepared([pair("The sky is ", "blue", "green")], tokenizer)
    assert texts(example, tokenizer) == ["The sky is", " blue</s>", " green</s>"]
    assert [answer.length for answer in example.answers] == [2, 2]


def test_an_empty_prompt_is_the_begin_token():
    assert prepared([pair("")])[0].prompt.tolist() == [0]
    with pytest.raises(InputError, match="row 1: the prompt is empty once tokenized"):
        prepared([pair("")], make_tokenizer(bos_token=None))


def test_which_reading_plain_strings_get():
    tokenizer = make_tokenizer(CHATML, eos="<end>")
    opening = "<turn>user\n2+2?<end>\n<turn>assistant\n"
    expected = [opening, "4<end>\n", "5<end>\n"]
    rows = [pair("2+2?", "4", "5"), pair("2+2?", "4<end>\n", "5<end>"), pair(opening, "4<end>\n", "5<end>\n")]
    for part, reading in ((rows[:2], "wrapped"), (rows[2:], "templated")):
        corpus = prepared(part, tokenizer)
        assert [texts(example, tokenizer) for example in corpus] == [expected] * len(part)
        assert corpus.audit.readings == {reading: len(part)}
    assert texts(prepared(rows, tokenizer, template="none")[0], tokenizer) == ["2+2?", "4<end>", "5<end>"]
    assert texts(prepared(rows, tokenizer, template="chat")[2], tokenizer)[0].count("<turn>user") == 2


def test_conversations_need_a_template_or_the_word_none(tmp_path):
    tokenizer, rows = make_tokenizer(), [pair([system("a"), user("b")], "c", "d")]
    with pytest.raises(InputError, match=r"no chat template. Set data\.template"):
        prepared(rows, tokenizer, invalid="drop")
    assert texts(prepared(rows, tokenizer, template="none")[0], tokenizer) == ["a\n\nb\n\n", "c</s>", "d</s>"]
    (tmp_path / "own.jinja").write_text(LLAMA3)
    (example,) = prepared(rows, tokenizer, template=tmp_path / "own.jinja")
    assert plain(example) == plain(prepared(rows, make_tokenizer(LLAMA3))[0])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "cannot be read"),
        ("", "the file is empty"),
        ("{% for %}", "not valid Jinja, line 1"),
        ("constant", "leaves out the assistant's `content`"),
        ("{{ messages.append(1) }}", "refuses it.*unsafe"),
    ],
)
def test_faulty_template_files(tmp_path, template, message):
    if template is not None:
        (tmp_path / "own.jinja").write_text(template)
    with pytest.raises(InputError, match=message):
        prepared([pair()], template=tmp_path / "own.jinja")


def test_a_tokenizer_that_sanitises_control_tokens_still_does():
    tokenizer = make_tokenizer(CHATML, sanitize_control_tokens=True)
    row = pair([user("a <turn> b")], [assistant("c <turn> d")], [assistant("e")])
    (example,) = prepared([row], tokenizer)
    assert_templates_own_ids(example, tokenizer, row)
    assert tokenizer.convert_tokens_to_ids("<turn>") not in example.answers[0].tokens


def test_truncation_left_in_the_tokenizer_cuts_nothing():
    tokenizer = make_tokenizer()
    tokenizer("The sky is blue", truncation=True, max_length=2)
    assert texts(prepared([pair()], tokenizer)[0], tokenizer) == ["The sky is", " blue</s>", " green</s>"]


def final(chosen, rejected):
    return {
        "context_with_chat_template": "<s>The sky is",
        "multi_chosen_decoded": chosen,
        "rejected_decoded": rejected,
    }


@pytest.mark.parametrize("spaces", ["bytes", "metaspace"])
def test_final_token_rows_gain_nothing(spaces):
    tokenizer = make_tokenizer(CHATML, adds="<s> $A", spaces=spaces)
    (example,) = prepared([final([" blue", "\n", "y"], " green")], tokenizer)
    assert example.final_token
    assert tokenizer.decode(example.prompt.tolist()).replace("<s> ", "<s>") == "<s>The sky is"
    tokens = [tokenizer.convert_ids_to_tokens(answer.tokens.tolist()) for answer in example.answers]
    space, newline = ("Ġ", "Ċ") if spaces == "bytes" else ("▁", "\n")
    assert tokens == [[f"{space}blue"], [newline], ["y"], [f"{space}green"]]
    assert [answer.rank for answer in example.answers] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (final([" blue sky"], " green"), "' blue sky' is 2 tokens"),
        (final([""], " green"), "is 0 tokens"),
        (final([" blue", " green"], " green"), "also chosen"),
    ],
)
def test_faulty_final_token_rows(row, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        prepared([row])


def real_tokenizer(name):
    with suppress(OSError):  # a copy on disk saves asking the hub
        return AutoTokenizer.from_pretrained(name, local_files_only=True)
    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"the tokenizer of {name} cannot be downloaded")


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        (
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            [
                pair([user("Name a tree.")], [assistant("An oak.")], [assistant("An oak tree, naïvely 🌳")]),
                pair([system("Be brief."), *CHAT], [assistant("\n\nclear ")], [assistant("")]),
            ],
        ),
        (
            "distilbert/distilgpt2",
            [pair(), pair("The sky is ", "blue", "green"), pair("Count: 1", "2 3<|endoftext|>", "\n")],
        ),
    ],
)
def test_ids_equal_trls(name, rows, tmp_path):
    trl = pytest.importorskip("trl")
    tokenizer = real_tokenizer(name)
    trainer = trl.DPOTrainer.__new__(trl.DPOTrainer)
    trainer._tokenizer = tokenizer
    args = trl.DPOConfig(str(tmp_path), max_length=None, use_cpu=True)
    theirs = trainer._prepare_dataset(datasets.Dataset.from_list(rows), tokenizer, args, "train")
    for example, expected in zip(prepared(rows, tokenizer), theirs, strict=True):
        assert example.prompt.tolist() == expected["prompt_ids"]
        assert [a.tokens.tolist() for a in example.answers] == [
            expected["chosen_ids"],
            expected["rejected_ids"],
        ]
