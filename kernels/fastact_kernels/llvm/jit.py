"""Detect the target CPU, and compile LLVM IR to machine code with llvmlite.

llvmlite is Numba's code generator. Numba itself is not imported: its type inference is not needed,
and loading it would double the time of the first call.
"""

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite
import numpy as np
from llvmlite import binding, ir

from ..locking import compiler_lock, locked_cache
from . import cache
from .symbols import Symbol, has_embedded_address, list_symbols

# Numba may hold llvmlite's lock on another thread when this one forks.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=binding.ffi.lib._lock._lock._at_fork_reinit)


class Target(NamedTuple):
    """The CPU to compile for: the host, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES is set."""

    cpu: str
    features: str  # in LLVM's format: "+avx2,-avx512f"
    instruction_set: str
    vector_bytes: int  # of one SIMD register
    is_x86: bool
    has_float16_conversion: bool
    has_fma: bool


@locked_cache
def get_target() -> Target:
    triple, cpu = binding.get_process_triple(), os.environ.get("NUMBA_CPU_NAME")
    default_features = "" if cpu == "generic" else binding.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", default_features)
    cpu = cpu or binding.get_host_cpu_name()
    enabled = {name[1:] for name in features.split(",") if name.startswith("+")}
    if not triple.startswith("x86"):
        is_arm = triple.startswith(("aarch64", "arm64"))
        return Target(cpu, features, "NEON" if is_arm else "portable", 16, False, is_arm, True)
    if {"avx512f", "avx512bw", "avx512dq"} <= enabled:
        return Target(cpu, features, "AVX-512", 64, True, True, True)
    name, vector_bytes = ("AVX2", 32) if "avx2" in enabled else ("SSE2", 16)
    return Target(cpu, features, name, vector_bytes, True, "f16c" in enabled, "fma" in enabled)


def _create_target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = get_target()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        target.cpu, target.features, opt=2, jit=True, reloc="static" if target.is_x86 else "default"
    )


_get_target_machine = locked_cache(_create_target_machine)


@locked_cache
def _get_engine_context() -> Any:
    context = binding.create_context()
    context._owned = True  # llvmlite then never frees it, so it outlives every engine's module
    return context


def _load_object_code(object_code: bytes) -> Any:
    """Return a new execution engine, which unmaps `object_code` when it is garbage-collected."""
    empty_module = binding.parse_assembly("", _get_engine_context())
    engine = binding.create_mcjit_compiler(empty_module, _create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    return engine


def _optimize_and_emit(llvm_ir: str, emit: Callable[[Any], Any]) -> Any:
    """Return `emit(module)`. Our loops are already vectorised, so a few cheap passes suffice."""
    with binding.create_context() as context, binding.parse_assembly(llvm_ir, context) as module:
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        options = binding.create_pipeline_tuning_options()
        passes.run(module, binding.create_pass_builder(_get_target_machine(), options))
        return emit(module)


class CompiledFunction(NamedTuple):
    """The machine code at `address` is valid while this object lives."""

    address: int
    llvm_ir: str | None  # None if the code came from the cache
    engine: Any

    def get_assembly(self) -> str:
        assert self.llvm_ir is not None, "compile with cache_key=None to get the assembly"
        with compiler_lock():
            return str(_optimize_and_emit(self.llvm_ir, _get_target_machine().emit_assembly))


def qualify_key(key: str) -> str:
    """Extend a cache key by the target, and the versions that generated code depends on."""
    python = sys.version, getattr(sys, "abiflags", ""), object.__basicsize__, tuple.__basicsize__
    libraries = np.__version__, llvmlite.__version__, binding.llvm_version_info
    return f"{python}{libraries}{binding.get_process_triple()}{get_target()}{key}"


def _read_object_code(key: str) -> bytes | None:
    """Return the cached object file, and bind its symbols: LLVM aborts on an unbound one."""
    if (entry := cache.read_entry(key)) is None:
        return None
    symbol_names, _, object_code = entry.partition(b"\0")
    try:
        for name in symbol_names.decode().splitlines():
            Symbol(name).bind()
    except KeyError:
        return None
    return object_code


def _write_object_code(key: str, module: Any, object_code: bytes) -> None:
    if not has_embedded_address(module):
        symbol_names = "\n".join(symbol.name for symbol in list_symbols(module))
        cache.write_entry(key, symbol_names.encode() + b"\0" + object_code)


def _build_module(name: str, argument_count: int, emit_body: Callable[[Any], None]) -> Any:
    module, machine = ir.Module(name), _get_target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    signature = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * argument_count)
    function = ir.Function(module, signature, name)
    function.attributes.add("nounwind")
    function.attributes.alignstack = 64  # otherwise spilled vectors straddle cache lines
    emit_body(function)
    return module


def compile_ir(
    name: str, argument_count: int, emit_body: Callable[[Any], None], is_permanent: bool,
    cache_key: str | None,
) -> CompiledFunction:  # fmt: skip
    """Compile `int64 name(int64, ...)`. `emit_body` fills in the llvmlite function.

    With `is_permanent` the code is never unloaded, so daemon threads can run it during exit.
    With a `cache_key` it is kept on disk, and a hit does not call `emit_body`. So `name` and
    `cache_key` must determine all that `emit_body` reads, except the target and fastact's source.
    """
    with compiler_lock():
        name, llvm_ir = f"fastact_{name}", None
        key = None if cache_key is None else qualify_key(f"{name}:{cache_key}")
        if key is None or (object_code := _read_object_code(key)) is None:
            module = _build_module(name, argument_count, emit_body)
            llvm_ir = str(module)
            object_code = _optimize_and_emit(llvm_ir, _get_target_machine().emit_object)
            if key is not None:
                _write_object_code(key, module, object_code)
        engine = _load_object_code(object_code)
        engine._owned = is_permanent  # llvmlite never frees an owned engine
        return CompiledFunction(engine.get_function_address(name), llvm_ir, engine)
