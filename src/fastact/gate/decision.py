"""Run trials until each case is known to be slower than the threshold, or not.

Screening trials measure every case. A case that exceeds the threshold in one is a suspect, and is
decided by a sign test on further trials only, since the screening trials have selection bias.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple, Self

# (cases, trial_index) -> each case's head time / base time, or NaN if contention invalidated it.
type TrialRunner[Key] = Callable[[Sequence[Key], int], dict[Key, float]]

SCREENING_TRIALS = 2
# The sign test assumes no noise distribution: for a case exactly at the threshold, each trial
# exceeds it with probability 1/2. Seven out of seven is 99.2% confidence.
CONFIDENCE = 0.99
PASS_MARGIN = 3  # a suspect passes with this many more trials under the threshold than over it
MAX_TRIALS = 20


def compute_sign_test(success_count: int, trial_count: int) -> float:
    """Return 1 − p of the one-sided sign test."""
    return sum(math.comb(trial_count, k) for k in range(success_count)) / float(2**trial_count)


class Suspect[Key: Hashable](NamedTuple):
    case: Key
    ratios: list[float]
    threshold: float
    contended_count: int = 0  # trials that returned NaN, which `ratios` omits

    def add_trial(self, ratio: float) -> Self:
        if math.isnan(ratio):
            return self._replace(contended_count=self.contended_count + 1)
        return self._replace(ratios=[*self.ratios, ratio])

    @property
    def slowdown(self) -> float:
        return statistics.median(self.ratios) - 1 if self.ratios else 0

    @property
    def slow_count(self) -> int:
        return sum(ratio > 1 + self.threshold for ratio in self.ratios)

    @property
    def confidence(self) -> float:
        """That the slowdown exceeds the threshold."""
        return compute_sign_test(self.slow_count, len(self.ratios))

    @property
    def verdict(self) -> Literal["slower", "fine", "unclear", "noisy"]:
        if self.confidence >= CONFIDENCE:
            return "slower"
        margin = len(self.ratios) - 2 * self.slow_count
        if margin >= (PASS_MARGIN if len(self.ratios) < MAX_TRIALS else 0):
            return "fine"
        is_exhausted = len(self.ratios) + self.contended_count >= MAX_TRIALS
        return "noisy" if is_exhausted and self.contended_count else "unclear"


class Decision[Key: Hashable](NamedTuple):
    screened: dict[Key, list[float]]  # each measured case's screening ratios, without NaN
    suspects: list[Suspect[Key]]


def run_trials[Key: Hashable](
    run_trial: TrialRunner[Key], cases: Sequence[Key], threshold: float
) -> Decision[Key]:
    """Only the cases that the first trial returns are measured further."""
    indices = itertools.count()
    if not (first := run_trial(cases, next(indices))):
        return Decision({}, [])
    trials = [first, *(run_trial(list(first), next(indices)) for _ in range(SCREENING_TRIALS - 1))]
    screened, suspects = {}, {}
    for case in first:
        ratios = [trial[case] for trial in trials]
        screened[case] = list(itertools.filterfalse(math.isnan, ratios))
        # One slow trial makes a suspect: more trials cost less than a missed regression.
        if any(math.isnan(ratio) or ratio > 1 + threshold for ratio in ratios):
            suspects[case] = Suspect(case, [], threshold)
    for _ in range(MAX_TRIALS):
        if not (pending := [case for case in suspects if suspects[case].verdict == "unclear"]):
            break
        trial = run_trial(pending, next(indices))
        suspects |= {case: suspects[case].add_trial(trial[case]) for case in pending}
    return Decision(screened, list(suspects.values()))
