"""Each turn is trained on as the model meets and writes it, or the row is refused."""

import pytest
from data.tokenization.test_rendering import FAMILIES, call, result, with_template
from data_helpers import CHATML, QWEN3, TEMPLATES, assistant, make_tokenizer, pair, prepared, system, texts, user

from preftune.core.errors import InputError

STRIPS = CHATML.replace("(m.content or '')", "m.content.split('</think>')[-1]")
OPENS = STRIPS.replace("assistant\n'", "assistant\n<think>\n'")


def turns(example, tokenizer):
    """Each run of scored tokens, with all that comes before it."""
    (answer,), found = example.answers, []
    for sequence, own in answer.sequences(example.prompt):
        flags = [True] * (own.stop - own.start) if answer.scored is None else answer.scored[own].tolist()
        flags = [False] * (len(sequence) - len(flags)) + flags + [False]
        edges = [place for place in range(1, len(flags)) if flags[place] != flags[place - 1]]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            found.append((tokenizer.decode(sequence[:start]), tokenizer.decode(sequence[start:end])))
    return found


@pytest.mark.parametrize("name", ["chatml", "llama3", "mistral", *sorted(set(FAMILIES) - {"glm4moe", "gemma3"})])
def test_every_turn_follows_the_prompt_that_it_has_in_use(name):
    tokenizer = with_template(name)
    chat = [system("RULE"), user("a"), assistant("ONE"), user("b"), assistant("TWO"), user("c"), assistant("THREE")]
    found = turns(prepared([{"messages": chat}], tokenizer)[0], tokenizer)
    for place, (context, said) in zip((2, 4, 6), found, strict=True):
        assert context == tokenizer.apply_chat_template(chat[:place], tokenize=False, add_generation_prompt=True)
        assert chat[place]["content"] in said


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4", "glm4moe"])
def test_calls_and_thoughts_are_learnt_and_results_are_not(name, monkeypatch):
    monkeypatch.delitem(TEMPLATES, "qwen3")  # the real one
    tokenizer = with_template(name)
    chat = [user("ASKED"), call(reasoning="FIRST"), result(), assistant("SAID", reasoning="SECOND")]
    chat += [user("AGAIN"), assistant("MORE", reasoning="THIRD")]
    found = turns(prepared([{"messages": chat}], tokenizer)[0], tokenizer)
    said = "".join(text for _, text in found)
    assert [said.count(word) for word in ("FIRST", "ARGUMENT", "SECOND", "SAID", "THIRD", "MORE")] == [1] * 6
    assert not any(word in said for word in ("ASKED", "RESULT", "AGAIN"))
    assert "SECOND" not in found[-1][0]


@pytest.mark.parametrize("template", [STRIPS, OPENS])
@pytest.mark.parametrize("answer", [assistant("<think>\nhm\n</think>\n\nYes"), assistant("Yes", reasoning="hm")])
def test_a_thought_that_the_template_strips_is_learnt_as_the_model_writes_it(template, answer):
    tokenizer = make_tokenizer(template)
    corpus = prepared([pair("a", answer, "<think>\nso\n</think>\n\nYes")], tokenizer)
    prompt, chosen, rejected = texts(corpus[0], tokenizer)
    assert prompt == tokenizer.apply_chat_template([user("a")], tokenize=False, add_generation_prompt=True)
    assert prompt + chosen == "<turn>user\na<end>\n<turn>assistant\n<think>\nhm\n</think>\n\nYes<end>\n"
    assert (rejected, corpus.audit.totals) == (chosen.replace("hm", "so"), {"kept_text": 1})


@pytest.mark.parametrize(
    ("template", "answer", "message"),
    [
        (TEMPLATES["llama3"], call(), "drops its tool calls"),
        (TEMPLATES["llama3"], [call(), result(), assistant("b")], "drops its tool calls"),
        (CHATML, assistant("b", reasoning="hm"), "no way to write one"),
        (CHATML, assistant("b", loss_weight=0.5), "the weight 0.5"),
        (CHATML, assistant("b", train_detail=[{"begin_offset": 0, "train": False}]), "parts of it"),
        (CHATML, assistant([{"text": "b", "train": False}, {"text": "c", "train": True}]), "parts of it"),
    ],
)
def test_what_cannot_be_learnt_as_it_is_given_is_refused(template, answer, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        prepared([pair("a", answer, "c")], make_tokenizer(template))


@pytest.mark.parametrize("key", ["weight", "loss_weight", "loss", "loss_scale", "train", "training"])
def test_marks_switch_turns_off(key):
    off, tokenizer = assistant("grey", **{key: 0}), make_tokenizer(CHATML)
    chats = [[user("a"), off, user("b"), assistant("blue"), user("c"), off], [user("a"), off]]
    corpus = prepared([{"messages": chat} for chat in chats], tokenizer)
    assert [texts(example, tokenizer)[1] for example in corpus] == ["blue<end>\n"]
    assert corpus.audit.totals == {"unscored": 1}


CHAT = [user("a"), assistant("b"), user("c"), assistant("d")]


@pytest.mark.parametrize(
    ("row", "settings", "learnt"),
    [
        ({"messages": CHAT}, {}, "b<end>\nd<end>\n"),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, {}, "b<end>\nd<end>\n"),
        ({"messages": CHAT}, {"template": "none"}, "b</s>d</s>"),
        ({"messages": CHAT}, {"max_tokens": 15, "overlong": "truncate"}, "b<end>\n"),
        ({"messages": CHAT}, {"turns": "last"}, "d<end>\n"),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, {}, "d<end>\n"),
        ({"messages": CHAT, "label": True}, {}, "d<end>\n"),
    ],
)
def test_which_turns_are_learnt(row, settings, learnt):
    tokenizer = make_tokenizer(CHATML)
    assert texts(prepared([row], tokenizer, **settings)[0], tokenizer)[1] == learnt


def test_the_limit_on_length_is_for_each_branch():
    tokenizer = make_tokenizer(STRIPS)
    chat = [user("a"), assistant("<think>" + "x" * 40 + "</think>b")] * 3
    whole = prepared([{"messages": chat}], tokenizer, max_tokens=110)[0]
    assert len(whole.answers[0].tokens) > 110
    cut = prepared([{"messages": chat}], tokenizer, max_tokens=70, overlong="truncate")[0]
    assert max(len(sequence) for sequence, _ in cut.answers[0].sequences(cut.prompt)) == 70


@pytest.mark.parametrize("spaces", ["bytes", "metaspace"])
def test_branches_that_are_encoded_from_where_they_part_have_the_tokens_of_the_whole(spaces):
    tokenizer = make_tokenizer(QWEN3, spaces=spaces)
    chat = [turn for n in range(6) for turn in (user(f"Sky {n}?"), assistant(f"<think>\nHm {n}</think> It is blue"))]
    (example,) = prepared([{"messages": chat}], tokenizer)
    expected = [tokenizer.apply_chat_template(chat[:end], return_dict=False) for end in range(2, 13, 2)]
    assert [sequence.tolist() for sequence, _ in example.answers[0].sequences(example.prompt)] == expected
