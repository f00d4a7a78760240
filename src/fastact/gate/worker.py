"""A script that times activations on request, with the fastact that its interpreter imports.

That can be any version, so this script uses only the public API. It loads its helpers by path from
the gate's version, and so base and head are timed by the same code.

    request                      reply
    {"cases": [...], "core": N}  {"indices": the cases that this version has, "modules": {...}}
    a case's index               its seconds per call
    {"l2_bytes": N}              each probe's seconds, by name
"""

import os
import runpy
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def _load_helper(name: str) -> Any:
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / f"{name}.py")))


@cache
def _make_probe_bursts(l2_bytes: int) -> dict[str, Any]:
    """Only baseline.py requests probes, from the gate's own version, so these modules exist."""
    from fastact.costs import probes, timing

    return {name: timing.Burst(probe) for name, probe in probes.make_probes(l2_bytes).items()}


def main() -> None:
    worker_channel = _load_helper("gate/worker_channel")
    channel = worker_channel.WorkerChannel()  # before any import that might print
    import fastact

    calls, lookup, timing = map(_load_helper, ("costs/calls", "costs/lookup", "costs/timing"))
    setup, pool, bursts = channel.receive(), calls.BufferPool(), {}
    for index, case in enumerate(setup["cases"]):
        try:
            function = lookup.find_function(case["function"])
        except lookup.FunctionNotFoundError:
            continue
        fastact.set_num_threads(case["threads"])
        call = calls.make_call(function, pool, case["form"], case["dtype"], case["elements"])
        bursts[index] = timing.Burst(call)
    if setup["core"] is not None:
        os.sched_setaffinity(0, [setup["core"]])
    channel.send({"indices": list(bursts), "modules": worker_channel.get_module_files()})
    while True:
        if isinstance(request := channel.receive(), int):
            fastact.set_num_threads(setup["cases"][request]["threads"])
            channel.send(bursts[request].measure_seconds())
        else:
            probes = _make_probe_bursts(request["l2_bytes"])
            channel.send({name: burst.measure_seconds() for name, burst in probes.items()})


if __name__ == "__main__":
    main()
