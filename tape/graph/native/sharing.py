"""Whether a short program is better off with the workers or alone.

That depends on how far apart the cores are and on what else runs, and both change. So it is tried
now and then. The tasks are the same either way, and so are the results.
"""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

from gradtape.graph.native import runtime

_LONG = 1e-3  # seconds, from which workers always help
_TRIAL = 4  # runs of each kind
_PERIOD = 256  # runs from one trial to the next; fewer at first, while the machine settles


class Sharing:
    """Runs one program in the way that was faster at the last trial."""

    def __init__(self) -> None:
        self._runs, self._period = 0, 4 * _TRIAL
        self._fastest = {True: 0.0, False: math.inf}  # by whether the work was shared

    def run(self, work: Callable[[int | None], Any]) -> Any:
        """Call `work` with the workers' job, or with None."""
        runs, fastest = self._runs, self._fastest
        self._runs = runs + 1
        if runs + 1 >= self._period:
            self._runs, self._period = 0, min(2 * self._period, _PERIOD)
        if runs >= 2 * _TRIAL:
            return runtime.workers.lend(work) if fastest[True] <= fastest[False] else work(None)
        shares = runs < _TRIAL
        if not shares and min(fastest.values()) > _LONG:
            fastest[False] = math.inf
            return runtime.workers.lend(work)
        start = perf_counter()
        result = runtime.workers.lend(work) if shares else work(None)
        seconds = perf_counter() - start
        fastest[shares] = min(fastest[shares], seconds) if runs % _TRIAL else seconds
        return result
