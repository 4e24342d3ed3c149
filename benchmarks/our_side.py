"""The preftune command, which also prints how long its reference pass took. It works on earlier releases too."""

import atexit
import time
from typing import Any

from preftune import cli
from preftune.core.process import tune_process


def main() -> None:
    tune_process()  # as the command does, before torch is imported
    from preftune.scoring.reference import PrecomputedReference

    fill, seconds = PrecomputedReference.fill, [0.0]

    def timed(*arguments: Any) -> bool:
        started = time.perf_counter()
        try:
            return fill(*arguments)
        finally:
            seconds.append(time.perf_counter() - started)

    PrecomputedReference.fill = timed
    atexit.register(lambda: print(f"reference seconds: {sum(seconds)}"))
    cli.main()


if __name__ == "__main__":
    main()
