"""The result file that `fastact bench --json` writes, and `compare` and `check` read.

The structs' field names are the file's keys. docs/benchmarking.md describes the format, and every
later release must still read version 1.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from .._files import UserError, write_atomically

FORMAT = "fastact-bench"
VERSION = 1
MAX_ELEMENTS = 2**28
MAX_FILE_BYTES = 2**26
FORMS = ("forward", "derivative")
FASTACT = "fastact"  # the `implementation` of our own kernels
_JSON_TYPE_NAMES = {str: "string", float: "float", bool: "boolean", list: "array", dict: "object"}
_Time = Annotated[float, Meta(gt=0, lt=1e12)]


class Machine(Struct, frozen=True):
    cpu: str
    architecture: str  # LLVM's name for the processor
    instruction_set: str
    cpus: int
    l2_bytes: int
    last_cache_bytes: int
    system: str
    gpu: str | None = None
    caches_assumed: bool | UnsetType = UNSET  # true if the system did not report the cache sizes

    @property
    def hardware(self) -> str:
        """The CPU's description. Times are comparable only if it is equal in both runs."""
        cache = "L2 unknown" if self.caches_assumed is True else f"L2 {self.l2_bytes // 1024} KiB"
        return f"{self.cpu} ({self.architecture}, {self.instruction_set}, {cache})"

    def get_device_name(self, device: str) -> str:
        return self.gpu or "GPU" if device == "cuda" else self.hardware


class Selection(NamedTuple):
    """The cases to measure: the Cartesian product of these lists."""

    functions: Sequence[str]
    dtypes: Sequence[str] = ("float32", "float16")
    sizes: Sequence[str] = ("cache",)
    threads: Sequence[int] = (1,)
    forms: Sequence[str] = FORMS


class CostCase(Struct, frozen=True):
    """The parameters of one timed call."""

    function: str
    form: Literal["forward", "derivative"]
    dtype: Literal["float16", "bfloat16", "float32", "float64"]
    size: Annotated[str, Meta(pattern="^(cache|memory|[0-9]+)$")]  # the value of --sizes
    elements: Annotated[int, Meta(ge=1, le=MAX_ELEMENTS)]
    threads: Annotated[int, Meta(ge=1, le=1024)]
    device: Literal["cpu", "cuda"]
    implementation: str  # "fastact", "NumPy", "libm", "copy", or "fastact" and an instruction set

    def __str__(self) -> str:
        threads = f", {self.threads} threads" if self.threads > 1 else ""
        return f"{self.function} {self.form} ({self.dtype}, {self.elements} elements{threads})"

    @property
    def is_fastact_on_cpu(self) -> bool:
        return (self.implementation, self.device) == (FASTACT, "cpu")


class Measurement(CostCase, frozen=True, omit_defaults=True):
    ns_per_element: _Time  # the median over rounds
    spread: Annotated[float, Meta(ge=0)]  # half the interquartile range, relative to the median
    bytes_per_element: Annotated[float, Meta(gt=0)]  # read and written
    turns_per_element: _Time  # in iterations of the clock probe; see probes.py
    noisy: bool = False  # the time was unstable in every attempt
    table: bool = False  # the kernel uses a lookup table instead of computing the function

    @property
    def bytes_per_ns(self) -> float:
        return self.bytes_per_element / self.ns_per_element

    @property
    def case(self) -> CostCase:
        return CostCase(*msgspec.structs.astuple(self)[: len(CostCase.__struct_fields__)])


class Results(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    created: str
    machine: Machine
    versions: dict[str, str]
    # The contention probes' times, by name. Unset if no CPU case fitted in L2.
    idle_probe_turns: dict[str, _Time] | UnsetType = UNSET
    measurements: list[Measurement]

    def describe_devices(self) -> str:
        devices = sorted({measurement.device for measurement in self.measurements})
        return " and ".join(map(self.machine.get_device_name, devices))


def save_results(results: Results, path: Path) -> None:
    """Write one measurement per line, so that the file can be read and diffed as text."""
    document = msgspec.to_builtins(results)
    lines = ",\n".join(f"    {json.dumps(record)}" for record in document.pop("measurements"))
    header = json.dumps(document, indent=2).removesuffix("\n}")
    write_atomically(path, f'{header},\n  "measurements": [\n{lines}\n  ]\n}}\n'.encode())


def load_results(path: Path) -> Results:
    def make_error(problem: str) -> UserError:
        return UserError(f"{path} {problem}; pass a file from `fastact bench --json`")

    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise make_error(f"exceeds {MAX_FILE_BYTES >> 20} MiB")
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise make_error(f"is not JSON, or is truncated: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise make_error(f'does not have "format": "{FORMAT}"')
    invalid_version = 'is invalid: the field "version"'
    if "version" not in document:
        raise make_error(f"{invalid_version} is missing")
    if type(version := document["version"]) is not int:  # excludes bool, a subclass of int
        type_name = "null" if version is None else _JSON_TYPE_NAMES[type(version)]
        raise make_error(f"{invalid_version} must be an integer, but its type is {type_name}")
    if version < 1:
        raise make_error(f"{invalid_version} must be at least 1, got {version}")
    if version > VERSION:
        raise UserError(
            f"{path} has format version {version}, but this fastact reads up to {VERSION}; "
            "upgrade fastact"
        )
    try:
        return msgspec.convert(document, Results, strict=False)
    except msgspec.ValidationError as error:
        raise make_error(f"is invalid: {error}") from None
