"""Report the gate's progress on stderr, in plain lines that suit a terminal and a CI log."""

import sys
import time

from ..costs.render import sanitize_text
from .decision import MAX_TRIALS, SCREENING_TRIALS

HEARTBEAT_SECONDS = 5


class ProgressLog:
    def __init__(self) -> None:
        self._start = self._last_line_time = time.monotonic()

    def _print_line(self, message: str) -> None:
        self._last_line_time = time.monotonic()
        line = f"[{self._last_line_time - self._start:3.0f} s] {sanitize_text(message)}"
        if sys.stderr:  # None if it is closed, and `print` would then write to stdout
            print(line, file=sys.stderr, flush=True)

    def report_trial(self, trial_index: int, case_count: int) -> None:
        if trial_index < SCREENING_TRIALS:
            self._print_line(f"screening trial {trial_index + 1} of {SCREENING_TRIALS}")
        else:
            trial = f"trial {trial_index + 1 - SCREENING_TRIALS} of at most {MAX_TRIALS}"
            self._print_line(f"confirmation {trial}; undecided cases: {case_count}")

    def report_case(self, name: str) -> None:
        """Name the running case, if nothing was printed for `HEARTBEAT_SECONDS`."""
        if time.monotonic() - self._last_line_time >= HEARTBEAT_SECONDS:
            self._print_line(f"running {name}")
