"""Environments are reused and closed, and nothing that a tool does ends the run or holds up the others."""

import asyncio
import datetime
import os
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scripted import CALL, PROMPT, environment_for, played

from preftune import InputError
from preftune.core.user_code import TimedOut, Worker
from preftune.sampling.episodes.episode import Episode
from preftune.sampling.episodes.pool import closing_environments
from preftune.sampling.judges import Case
from preftune.sampling.judges.arguments import value_of
from preftune.sampling.judges.environment import own_reward
from preftune.sampling.judges.signature import Signature


@pytest.fixture
def sandbox():
    class Sandbox:
        made, closed = [], []

        def __init__(self):
            self.made.append(self)
            self.threads = {threading.get_ident()}

        def reset(self, **row):
            self.threads.add(threading.get_ident())

        def wait(self, seconds: float) -> str:
            """Wait.

            Args:
                seconds: How long.
            """
            time.sleep(seconds)

        def close(self):
            self.threads.add(threading.get_ident())
            self.closed.append(self)

    return Sandbox


def test_an_instance_is_reused_in_its_own_thread_and_closed_once_but_not_by_the_model(sandbox):
    with closing_environments():
        environment = environment_for(factory=sandbox)
        for _ in range(3):
            sample, seen, _ = played([CALL % ("close", "{}"), "Done."], environment=environment)
        assert (len(sandbox.made), sandbox.closed) == (1, [])
        assert ("close" in seen[0], "no tool close" in sample.messages[1]["content"]) == (False, True)
    assert (sandbox.closed, len(sandbox.made[0].threads)) == (sandbox.made, 1)


@pytest.mark.parametrize("ending", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
def test_episodes_under_way_are_closed_on_a_failure_or_a_signal(sandbox, ending):
    def run():
        environment = environment_for(factory=sandbox)
        assert all(episode.settle() for episode in [Episode(environment, PROMPT, 9, None) for _ in range(3)])
        if ending is SystemExit:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(5)
        raise ending

    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with pytest.raises(ending), closing_environments():
        run()
    assert signal.signal(signal.SIGTERM, before) == signal.SIG_DFL
    assert (len(sandbox.made), {*sandbox.closed}) == (3, {*sandbox.made})


def test_an_instance_whose_tool_timed_out_is_closed_and_not_reused(sandbox):
    with closing_environments():
        environment = environment_for(factory=sandbox, timeout=0.3)
        played([CALL % ("wait", '{"seconds": 1}'), "Done."], environment=environment)
        played(["Done."], environment=environment)
    assert (len(sandbox.made), sandbox.closed) == (2, sandbox.made)


def test_a_class_that_is_refused_is_closed_and_a_failure_to_close_is_a_warning(sandbox, caplog):
    class Undescribed(sandbox):
        def look(self, at): ...

        async def close(self):
            raise OSError("gone")

    with pytest.raises(InputError, match="cannot be described"), closing_environments():
        environment_for(factory=Undescribed)
    assert "1 environments failed to close, the first with OSError: gone" in caplog.text


def test_state_that_reset_forgets_is_warned_of(caplog):
    class Forgetful:
        def __init__(self):
            self.moves, self.turns, self.episodes = [], 0, 0

        def reset(self, **row):
            self.turns, self.episodes = 0, self.episodes + 1

        def reply(self, answer):
            self.moves.append(answer)
            self.turns += 1

    environment = environment_for(tools=(), factory=Forgetful)
    for _ in range(6):
        played(["Done."], environment=environment)
    assert re.findall(r"`(\S+)` keeps its value", caplog.text) == ["Forgetful.moves"]


class Desk:
    def reset(self, **row):
        self.closed = []

    def close(self, ticket: int) -> str:
        """Close a ticket.

        Args:
            ticket: Its number.
        """
        self.closed.append(10 // ticket)
        return "Closed."


def test_a_final_tool_ends_the_episode_unless_it_fails():
    def close(*tickets):
        return "\n".join(CALL % ("close", f'{{"ticket": {ticket}}}') for ticket in tickets)

    environment = environment_for(factory=Desk, final_tools="close", max_turns=2)
    sample, _, _ = played([close(0), "<think>5?</think>Here.\n" + close(2, 5), "More."], environment=environment)
    results = [turn["content"] for turn in sample.messages if turn["role"] == "tool"]
    assert results[1:] == ["Closed.", "Not run: the episode has ended."]
    assert (sample.episode["turns"], sample.episode["errors"], sample.ended) == (2, 1, True)
    assert (sample.split.thought, sample.split.final_answer) == ("5?", "Here.")
    with pytest.raises(InputError, match=r"env\.final_tools: there is no tool `clos`.*close"):
        environment_for(factory=Desk, final_tools=["clos"])


def test_a_stop_text_ends_a_turn_and_the_template_closes_it():
    class Search:
        def reset(self, **row): ...

        def reply(self, answer):
            return "Found." if answer.endswith("</q>") else None

    sample, seen, _ = played(["<q>oak</q>", "<think>Is it 7"], tools=(), factory=Search, stop=["</q>", "7"])
    assert "assistant\n<q>oak</q><|im_end|>\n<|im_start|>user\nFound." in seen[1]
    assert (sample.episode["scored"].count(True), sample.ended) == (len(sample.tokens), True)
    assert sample.episode["environment_tokens"] == sample.episode["scored"].count(False)
    assert (sample.split.in_thought, sample.split.final_answer) == (True, "")


def with_tool(body, **settings):
    def fetch() -> str:
        """Fetch."""
        return body()

    return played([CALL % ("fetch", "{}"), "Done."], tools=[fetch], timeout=5, **settings)


class Unprintable(Exception):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "error",
    [asyncio.CancelledError, KeyboardInterrupt, GeneratorExit, Unprintable, InputError("\ud800"), StopIteration],
)
def test_whatever_a_tool_raises_is_told_to_the_model(error, is_async):
    def fail():
        raise error

    async def fail_later():
        fail()

    sample, _, _ = with_tool(fail_later if is_async else fail)
    assert (sample.episode["errors"], sample.ended) == (1, True)
    assert b"TimedOut" not in sample.messages[1]["content"].encode()


def test_code_that_a_tool_runs_cannot_pass_for_an_environment_that_needs_signals():
    code = "import signal; signal.signal(signal.SIGUSR2, signal.SIG_IGN)"
    sample, _, _ = with_tool(lambda: exec(code))
    assert "main thread" in sample.messages[1]["content"]


@pytest.mark.parametrize(
    ("result", "shown", "passed"),
    [
        ([("oak", 3), ("\ud800", None)], "[('oak', 3), ('\\ud800', None)]", None),
        ([], "[]", None),
        ([datetime.date(2020, 1, 2)], "[datetime.date(2020, 1, 2)]", ["2020-01-02"]),
        ([{"type": "text", "text": "An oak."}], "An oak.", None),
        ([np.False_], "[np.False_]", [False]),
        ({"a": [1]}, "{'a': [1]}", "{'a': [1]}"),
    ],
)
def test_the_model_reads_text_and_a_function_of_trls_gets_a_list_as_a_list(result, shown, passed):
    sample, seen, _ = with_tool(lambda: result)
    assert f"\n{shown}\n" in seen[1]
    completion = value_of("answer", Case(PROMPT, (sample,)), Signature(is_trl=True, answer_form="as_prompt"))
    assert completion[1]["content"] == (passed or result)


def test_an_image_is_never_shown_as_its_address():
    for result in (Image.new("L", (1, 1)), [{"type": "image", "image": Image.new("L", (1, 1))}]):
        with pytest.raises(InputError, match="the tool `fetch` returned an image, on row 1"):
            with_tool(lambda result=result: result)
    sample, _, _ = with_tool(lambda: [{"type": "image_url", "image_url": {"url": "oak.png"}}])
    assert ("cannot be shown" in sample.messages[1]["content"], sample.episode["errors"]) == (True, 1)


def test_an_async_tool_that_blocks_times_out_alone():
    release, begun = threading.Event(), threading.Event()

    async def waits(seconds):
        begun.set()
        await asyncio.sleep(seconds)
        return asyncio.get_running_loop()

    async def blocks():
        release.wait(20)

    under_way = Worker(2).call(waits, 0.2)
    begun.wait(5)
    blocking, queued = Worker(2).call(blocks), Worker(2).call(waits, 0.2)
    try:
        assert isinstance(blocking.exception(), TimedOut)
        spare_loop = queued.result()
    finally:
        release.set()
    assert under_way.result() is Worker(2).call(waits, 0).result() is not spare_loop


def test_time_spent_behind_other_async_tools_does_not_count():
    async def busy():
        time.sleep(0.1)
        return asyncio.get_running_loop()

    futures = [Worker(0.4).call(busy) for _ in range(8)]
    assert len({future.result() for future in futures}) == 1


def test_the_tool_and_the_environment_in_the_docs_work():
    page = (Path(__file__).parents[2] / "docs" / "guides" / "agent-tools.md").read_text(encoding="utf-8")
    module = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(code, module)
    sample, _, _ = played([CALL % ("price", '{"item": "elm"}'), "Done."], tools=[module["price"]])
    assert sample.messages[1]["content"] == "elm costs 90 euros."

    class Stocked(module["Shop"]):
        def reset(self, **row):
            return super().reset({"oak": 120, "elm": 90})

    with closing_environments():
        environment = environment_for(tools=(), factory=Stocked, final_tools=["buy"])
        own_reward(environment)
        for item, reward in (("elm", 1), ("oak", 0)):
            turns = [CALL % ("price", '{"item": "oak"}'), CALL % ("buy", f'{{"item": "{item}"}}')]
            sample, _, _ = played(turns, environment=environment)
            assert (sample.messages[1]["content"], sample.episode["scores"]) == ("oak costs 120 euros.", [reward])


@pytest.mark.parametrize("slow", ["making", "reset"])
def test_an_instance_that_is_busy_when_the_command_ends_is_closed_in_its_own_thread(slow):
    made, closed, begun = [], [], threading.Event()

    def pause(where):
        if where == slow and len(made) == 2:
            begun.set()
            time.sleep(0.2)

    class Shop:
        def __init__(self):
            made.append(threading.get_ident())
            pause("making")

        def reset(self, **row):
            pause("reset")

        def close(self):
            closed.append(threading.get_ident())

    with closing_environments():
        environment = environment_for(tools=(), factory=Shop)
        assert Episode(environment, PROMPT, 50, None).settle()
        second = Episode(environment, PROMPT, 50, None)
        while not begun.is_set():
            second.settle(time.monotonic() + 0.01)
    assert sorted(closed) == sorted(made)
