"""Calls into a user's judges, tools and environments, which may be async and may fail in any way."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from typing import Any

from preftune.core.errors import first_line

# A call of exit() must not end the command as a success.
FAILURES = Exception, SystemExit


def described(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it called exit({'' if error.code is None else repr(error.code)})"
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}"


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__name__", type(function).__name__))


def started(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Future[Any]:
    """A plain function has ended when this returns. An async one goes on beside the caller."""
    future: Future[Any] = Future()

    async def finish(awaitable: Awaitable[Any]) -> None:
        try:
            future.set_result(await awaitable)
        except BaseException as error:  # SystemExit would end the event loop, and the caller would wait for ever
            future.set_exception(error if isinstance(error, FAILURES) else RuntimeError(described(error)))

    try:
        result = function(*arguments, **keywords)
    except FAILURES as error:
        future.set_exception(error)
        return future
    if inspect.isawaitable(result):
        asyncio.run_coroutine_threadsafe(finish(result), _event_loop())
    else:
        future.set_result(result)
    return future


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since async clients are tied to their loop. In a thread, since a notebook has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
