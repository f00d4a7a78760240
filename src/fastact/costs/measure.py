"""Expand a `Selection` into cases, and time each with its baselines and probes."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict, replace

import fastact as fa
from fastact_kernels.cpu.decompose import uses_memory_table

from .._files import UserError
from . import baselines, calls, lookup, probes, results
from .gpu import GpuTimer
from .hardware import detect_machine, get_versions
from .results import FASTACT, CostCase, Machine, Measurement, Results, Selection
from .timing import Call, PreemptionDetector, is_unstable, time_interleaved

type ProgressCallback = Callable[[float], None]  # receives each step's fraction of the total work

MAX_ATTEMPTS = 3  # for a noisy case
MIN_IDLE_ROUNDS = 2  # a case with fewer rounds without contention is noisy
CORE_FUNCTIONS = (
    *("identity", "linear", "step", "sigmoid", "tanh", "softsign", "relu", "leaky_relu", "elu"),
    *("softplus", "gelu", "gelu_tanh", "silu", "swish"),
)
# The environment variables that select each instruction set, widest first.
INSTRUCTION_SETS = {
    "AVX-512": {},
    "AVX2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"},
    "SSE2": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
}


def list_functions() -> list[str]:
    """Return the names of all built-in functions, the unary elementwise ones first."""
    names = dict.fromkeys([*CORE_FUNCTIONS, *fa.names()])
    return sorted(names, key=lambda name: not calls.is_unary_elementwise(fa.get(name)))


def get_function(name: str) -> Any:
    return baselines.tanh_two_exp if name == "tanh_two_exp" else lookup.find_function(name)


def _count_bytes_per_element(name: str, form: str, dtype: str) -> float:
    return calls.compute_traffic(get_function(name), form) * calls.lookup_dtype(dtype).itemsize


def list_cases(
    selection: Selection, machine: Machine, gpu: GpuTimer | None = None
) -> list[CostCase]:
    """Return fastact's cases, with the sizes "cache" and "memory" resolved to element counts."""
    # A data-centre GPU's L2 has two partitions, and each can hold its own copy of the data.
    cache_bytes = gpu.l2_bytes / 3 if gpu else machine.l2_bytes / 2
    # An out-of-cache array is 2× the last-level cache, or 8× on a GPU, where timing is cheap.
    memory_bytes = max(8 * gpu.l2_bytes, 2**26) if gpu else 2 * machine.last_cache_bytes
    memory_bytes = min(max(memory_bytes, 2**25), 2**29 if gpu else 2**27)
    cases = []
    for dtype, size, threads, name, form in itertools.product(
        selection.dtypes, selection.sizes, selection.threads, selection.functions, selection.forms
    ):
        cache_count = int(cache_bytes / _count_bytes_per_element(name, form, dtype))
        named_counts = {
            "cache": cache_count - cache_count % calls.ROW_LENGTH,
            "memory": memory_bytes // calls.lookup_dtype(dtype).itemsize,
        }
        count = calls.round_element_count(get_function(name), named_counts.get(size) or int(size))
        fields = name, form, dtype, size, count, threads, "cuda" if gpu else "cpu", FASTACT
        cases.append(CostCase(*fields))  # type: ignore[arg-type]
    return cases


def uses_lookup_table(case: CostCase) -> bool:
    function = calls.select_form(get_function(case.function), case.form)
    if not (case.is_fastact_on_cpu and hasattr(function, "dispatcher")):
        return False  # a baseline, or a user's callable without a kernel
    program = function.dispatcher.get_default_program(calls.lookup_dtype(case.dtype))
    return uses_memory_table(program)


def _summarize_rounds(
    case: CostCase, seconds: list[float], clock_seconds: list[float]
) -> Measurement:
    lower_quartile, median, upper_quartile = np.percentile(seconds, [25, 50, 75]).tolist()
    turns = statistics.median(map(probes.convert_to_turns, seconds, clock_seconds))
    return Measurement(
        **asdict(case),
        ns_per_element=float(f"{median / case.elements * 1e9:.4g}"),
        spread=round((upper_quartile - lower_quartile) / 2 / median, 4),
        bytes_per_element=_count_bytes_per_element(case.function, case.form, case.dtype),
        turns_per_element=float(f"{turns / case.elements:.4g}"),
        noisy=is_unstable(seconds),
    )


class CaseTimer:
    """Times cases next to the probes, and keeps all samples to estimate the probes' idle times."""

    def __init__(self, machine: Machine, rounds: int, gpu: GpuTimer | None = None) -> None:
        self._machine, self._rounds, self._gpu = machine, rounds, gpu
        self._probes = probes.make_probes(machine.l2_bytes)
        self._samples: dict[CostCase, list[probes.Sample]] = defaultdict(list)

    def measure_selection(
        self, selection: Selection, all_baselines: bool, on_progress: ProgressCallback
    ) -> list[Measurement]:
        """Without `all_baselines`, NumPy is timed only for the forward form in the first dtype."""
        cases, gpu = list_cases(selection, self._machine, self._gpu), self._gpu
        measurements: list[Measurement] = []
        for _, members in itertools.groupby(cases, lambda c: (c.dtype, c.size, c.threads)):
            group = list(members)
            fa.set_num_threads(group[0].threads)
            pool = calls.BufferPool(gpu.copy_to_device) if gpu else calls.BufferPool()
            case_calls: dict[CostCase, Call] = {}
            for case in group:
                case_calls |= self._make_calls(case, pool, all_baselines, selection.dtypes[0])
            best = self._time_cases(case_calls, on_progress, len(group) / len(cases))
            for _ in range(MAX_ATTEMPTS - 1):
                noisy_cases = [m.case for m in self._exclude_contention(best.values()) if m.noisy]
                retries = {case: case_calls[case] for case in noisy_cases}
                for case, retry in self._time_cases(retries, on_progress, 0).items():
                    # Noise only adds time.
                    best[case] = min(best[case], retry, key=lambda m: (m.noisy, m.ns_per_element))
            measurements += best.values()
        return self._exclude_contention(measurements)

    def estimate_idle_turns(self) -> dict[str, float]:
        return probes.estimate_idle_turns(itertools.chain(*self._samples.values()))

    def _make_calls(
        self, case: CostCase, pool: calls.BufferPool, all_baselines: bool, first_dtype: str
    ) -> dict[CostCase, Call]:
        """Return a case and its call for each implementation that supports `case`."""
        name, form, function = case.function, case.form, get_function(case.function)
        inputs, out = calls.make_operands(function, pool, form, case.dtype, case.elements)
        by_name: dict[str, Call | None] = {}
        by_name[FASTACT] = partial(calls.select_form(function, form), *inputs, out=out)
        if self._gpu and (name, form) == ("identity", "forward"):
            by_name["copy"] = self._gpu.make_copy_call(inputs[0], out)
        if self._gpu and case.size == "cache":
            by_name = {key: call and self._gpu.capture_graph(call) for key, call in by_name.items()}
        if not self._gpu and case.size == "cache" and case.threads == 1:
            if all_baselines or (case.dtype, form) == (first_dtype, "forward"):
                by_name["NumPy"] = baselines.make_numpy_call(name, form, inputs)
            if all_baselines:
                by_name["libm"] = baselines.make_libm_call(name, form, inputs[0], out)
        return {replace(case, implementation=key): call for key, call in by_name.items() if call}

    def _select_contention_probes(self, case: CostCase) -> tuple[str, ...]:
        """Contention is probed only for the cases that the gate compares in turns."""
        byte_count = case.elements * _count_bytes_per_element(case.function, case.form, case.dtype)
        is_probed = case.is_fastact_on_cpu and byte_count <= self._machine.l2_bytes
        return probes.CONTENTION_PROBES if is_probed else ()

    def _time_cases(
        self, case_calls: dict[CostCase, Call], on_progress: ProgressCallback, work_fraction: float
    ) -> dict[CostCase, Measurement]:
        # The frequency and the contention can change within a round, so every case has its probes.
        sequence = {
            (case, name): call if name == "case" else self._probes[name]
            for case, call in case_calls.items()
            for name in ("clock", "case", *self._select_contention_probes(case))
        }
        detector = PreemptionDetector()
        timer = (self._gpu or detector).time_calls
        step = partial(on_progress, work_fraction / max(len(sequence), 1) / (self._rounds + 1))
        with np.errstate(all="ignore"):
            times = time_interleaved(sequence, self._rounds, timer, step)
        measurements = {}
        for case, call in case_calls.items():
            measurements[case] = _summarize_rounds(case, times[case, "case"], times[case, "clock"])
            if detector.was_preempted(call):
                measurements[case] = replace(measurements[case], noisy=True)
            if probe_names := self._select_contention_probes(case):
                for index, clock_seconds in enumerate(times[case, "clock"]):
                    turns = {
                        name: probes.convert_to_turns(times[case, name][index], clock_seconds)
                        for name in ("case", *probe_names)
                    }
                    self._samples[case].append(probes.Sample(turns.pop("case"), turns))
        return measurements

    def _exclude_contention(self, measurements: Iterable[Measurement]) -> list[Measurement]:
        """Compute `turns_per_element` from the idle rounds, or set `noisy` if there are too few."""
        idle_turns, corrected = self.estimate_idle_turns(), []
        for measurement in measurements:
            samples = self._samples.get(measurement.case, [])
            idle_times = probes.select_idle_times(samples, idle_turns)
            if len(idle_times) >= MIN_IDLE_ROUNDS:
                turns = statistics.median(idle_times) / measurement.elements
                measurement = replace(measurement, turns_per_element=float(f"{turns:.4g}"))
            elif samples:
                measurement = replace(measurement, noisy=True)
            corrected.append(measurement)
        return corrected


def list_narrower_instruction_sets(machine: Machine) -> list[str]:
    names = itertools.dropwhile(lambda name: name != machine.instruction_set, INSTRUCTION_SETS)
    return list(names)[1:]


def _measure_in_subprocess(instruction_set: str, selection: Selection) -> list[Measurement]:
    """Measure the in-cache cases on `instruction_set`. A process cannot change its JIT target."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "narrower.json")
        functions = [name for name in selection.functions if name != "tanh_two_exp"]
        command = [sys.executable, "-m", "fastact", "bench", "--quick", "--sizes", "cache"]
        command += ["--device", "cpu"]
        command += ["--functions", *functions, "--dtype", *selection.dtypes, "--json", str(path)]
        environment = os.environ | INSTRUCTION_SETS[instruction_set]
        # The output is UTF-8, which the locale's encoding may be unable to decode.
        process = subprocess.run(command, env=environment, capture_output=True, errors="replace")
        if process.returncode:
            reason = process.stderr.strip()[-300:]
            raise UserError(f"--narrower failed to measure {instruction_set}: {reason}")
        measurements = results.load_results(path).measurements
    label = f"{FASTACT} {instruction_set}"
    return [replace(m, implementation=label) for m in measurements if m.implementation == FASTACT]


def run_benchmark(
    selection: Selection,
    rounds: int,
    on_progress: ProgressCallback,
    *,
    devices: Sequence[str],
    all_baselines: bool,
    narrower: bool,
    on_gpu_error: Callable[[Exception], None] | None = None,
) -> Results:
    """Measure `selection` on `devices`; with `narrower`, on narrower instruction sets too.

    With `on_gpu_error`, a failure on the GPU is passed to it, and the CPU's results are returned.
    """
    gpu = GpuTimer() if "cuda" in devices and not on_gpu_error else None  # fail before any timing
    machine = detect_machine()
    instruction_sets = list_narrower_instruction_sets(machine) if narrower else []
    weight = 1 / (len(devices) + len(instruction_sets))

    def measure_device(timer: CaseTimer, selection: Selection) -> list[Measurement]:
        measurements = timer.measure_selection(
            selection, all_baselines, lambda fraction: on_progress(fraction * weight)
        )
        return [replace(m, table=uses_lookup_table(m)) for m in measurements]

    cpu_timer = CaseTimer(machine, rounds)
    measurements = measure_device(cpu_timer, selection) if "cpu" in devices else []
    for instruction_set in instruction_sets:
        measurements += _measure_in_subprocess(instruction_set, selection)
        on_progress(weight)
    if "cuda" in devices:
        try:
            gpu = gpu or GpuTimer()
            gpu_timer = CaseTimer(machine, rounds, gpu)
            measurements += measure_device(gpu_timer, selection._replace(threads=[1]))
            machine = replace(machine, gpu=gpu.name)
        except Exception as error:
            if not on_gpu_error:
                raise
            on_gpu_error(error)
    return Results(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=machine,
        versions=get_versions(),
        idle_probe_turns=cpu_timer.estimate_idle_turns() or UNSET,
        measurements=measurements,
    )
