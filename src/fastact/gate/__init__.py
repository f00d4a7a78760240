"""The regression gate behind `fastact check`: is the *head* slower than the *base*?

Base and head are the two *sides* (`sides`). A *trial* times both in new worker processes, and
returns head time / base time for each case: `trials` for activations, `suite` for a project's
pytest-benchmark tests, `baseline` against a result file. `decision` repeats trials until each case
has a verdict, and `report` formats the verdicts.
"""
