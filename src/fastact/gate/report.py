"""Format the gate's decision as tables and as JSON, and select the exit status."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..costs.render import Table
from .decision import Decision, Suspect, compute_sign_test

EXIT_OK, EXIT_SLOWER, EXIT_INCONCLUSIVE = 0, 1, 2


class CaseResult(NamedTuple):
    """An element of "cases" in the JSON output. None means that every trial was contended."""

    name: str
    verdict: str
    ratio: float | None  # the median of head time / base time
    confidence: (
        float | None
    )  # that `ratio` is within the threshold if "fine", and otherwise over it
    trials: int


class GateReport(NamedTuple):
    exit_status: int
    summary: str
    tables: Sequence[Table] = ()
    threshold: float | None = None
    cases: Sequence[CaseResult] = ()
    not_compared: Mapping[str, str] = {}  # the reason, by name
    notes: Sequence[str] = ()

    def format_json(self) -> str:
        verdicts = {EXIT_OK: "fine", EXIT_SLOWER: "slower"}
        document = {
            "verdict": verdicts.get(self.exit_status, "inconclusive"),
            "exit_status": self.exit_status,
            "summary": self.summary,
            "threshold": self.threshold,
            "cases": [case._asdict() for case in self.cases],
            "not_compared": [{"name": n, "reason": r} for n, r in self.not_compared.items()],
            "notes": self.notes,
        }
        return json.dumps(document, indent=2, allow_nan=False)


def _list_case_results(decision: Decision[Any], threshold: float) -> Iterator[CaseResult]:
    suspects = {suspect.case: suspect for suspect in decision.suspects}
    for case, screening_ratios in decision.screened.items():
        result = suspects.get(case) or Suspect(case, screening_ratios, threshold)
        verdict, count = result.verdict if case in suspects else "fine", len(result.ratios)
        agreeing_count = count - result.slow_count if verdict == "fine" else result.slow_count
        ratio = 1 + result.slowdown if count else None
        confidence = compute_sign_test(agreeing_count, count) if count else None
        yield CaseResult(str(case), verdict, ratio, confidence, count)


def _format_row(suspect: Suspect[Any]) -> list[str]:
    if not (ratios := suspect.ratios):
        return [str(suspect.case), suspect.verdict, "", "", "0 of 0", ""]
    slowdown, confidence = f"{suspect.slowdown:+.1%}", f"{suspect.confidence:.1%}"
    slowdown_range = f"{min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}"
    slow_trials = f"{suspect.slow_count} of {len(ratios)}"
    return [str(suspect.case), suspect.verdict, slowdown, slowdown_range, slow_trials, confidence]


def build_report(
    decision: Decision[Any],
    threshold: float,
    excluded: Mapping[str, Sequence[str]],
    failures: Mapping[str, str],
    baseline_error: str = "",
    warnings: Sequence[str] = (),
) -> GateReport:
    """`excluded` maps a reason to the names that were not compared, `failures` a name to its error.

    `failures` and `baseline_error` prevent a pass. `warnings` do not affect the exit status.
    """
    suspects = sorted(decision.suspects, key=lambda suspect: -suspect.slowdown)
    flagged = [suspect for suspect in suspects if suspect.verdict != "fine"]
    verdicts = [suspect.verdict for suspect in flagged]
    case_count, limit = len(decision.screened), f"{threshold * 100:g}%"
    status, title = EXIT_INCONCLUSIVE, "COULD NOT JUDGE: "
    if slower_count := verdicts.count("slower"):
        status = EXIT_SLOWER
        title = f"SLOWER: {slower_count} of {case_count} cases regressed by more than {limit}"
    elif noisy_count := verdicts.count("noisy"):
        title += f"the machine is too noisy for {noisy_count} of {case_count} cases"
    elif baseline_error:
        title += baseline_error
    elif flagged:
        title += f"{len(flagged)} of {case_count} cases are too close to the threshold of {limit}"
    elif not case_count:
        title += "nothing was compared"
    elif failures:
        title += f"{case_count} cases are fine"
    else:
        status, title = EXIT_OK, f"OK: 0 of {case_count} cases regressed by more than {limit}"
    groups = {"failed": failures, **excluded}
    title += "".join(f"; {len(names)} {reason}" for reason, names in groups.items() if names)
    notes = []
    if ratios := list(map(statistics.median, filter(None, decision.screened.values()))):
        notes.append(f"The median case changed by {statistics.median(ratios) - 1:+.1%}.")
    if case_count:
        notes.append(f"Suspects measured again: {len(suspects)}.")
    if contended_count := max((suspect.contended_count for suspect in suspects), default=0):
        notes.append(f"Trials discarded for contention: up to {contended_count} for one case.")
    header = ["case", "verdict", "time", "range", "trials over", "confidence"]
    rows, note = list(map(_format_row, flagged)), " ".join([*notes, *warnings])
    tables = [Table(title, header, rows, note, text_column_count=2)]
    reasons = {name: reason for reason, names in excluded.items() for name in names}
    reasons |= failures
    if rows := [[name, reason] for name, reason in reasons.items()]:
        tables.append(Table("Not compared", ["case", "reason"], rows, text_column_count=2))
    cases = list(_list_case_results(decision, threshold))
    return GateReport(status, title, tables, threshold, cases, reasons, [*notes, *warnings])
