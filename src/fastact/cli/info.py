"""Print the library versions, CPU, vector width, thread count, kernel cache, and the GPU."""

from argparse import ArgumentParser, Namespace

from . import options


def add_arguments(parser: ArgumentParser) -> None:
    """`info` has no arguments."""


def run_command(arguments: Namespace) -> None:
    from fastact_kernels.cuda.device import describe_current_gpu
    from fastact_kernels.llvm.cache import describe_cache
    from fastact_kernels.llvm.jit import get_target

    from ..costs.hardware import detect_machine, get_versions

    gpu = describe_current_gpu()  # imports CuPy, so that `get_versions` lists it
    machine, target = detect_machine(), get_target()
    warning = "" if target.has_fma else "; no FMA, so kernels are accurate but slow"
    caches = f"L2 {machine.l2_bytes // 1024} KiB, last {machine.last_cache_bytes // 1024} KiB"
    fields = get_versions() | {
        "system": machine.system,
        "CPU": f"{machine.cpu} ({machine.architecture}), {machine.cpus} available",
        "caches": f"unknown; bench assumes {caches}" if machine.caches_assumed is True else caches,
        "vectors": f"{machine.instruction_set}, {target.vector_bytes * 8} bits{warning}",
        "threads": str(options.get_default_thread_count()),
        "kernels": describe_cache(),
        "GPU": gpu,
    }
    for name, value in fields.items():
        print(f"{name:<9} {value}")
