"""Target-specific hints and memory accesses: prefetches, and masked or non-temporal stores."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from ...llvm.builder import I32, Builder, Int
from ...llvm.jit import get_target

CACHE_LINE_BYTES = 64


def mangle_type(llvm_type: Any) -> str:
    """Return the suffix that an integer or integer vector type adds to an intrinsic's name."""
    is_vector = isinstance(llvm_type, ir.VectorType)
    return f"v{llvm_type.count}{llvm_type.element}" if is_vector else str(llvm_type)


def emit_prefetch(builder: Builder, address: Int, byte_count: int) -> None:
    """Prefetch data for reading into all cache levels. An invalid `address` does not fault."""
    for offset in range(0, byte_count, CACHE_LINE_BYTES):
        pointer = builder.to_pointer(address + offset)
        builder.call("llvm.prefetch.p0", pointer, I32(0), I32(3), I32(1))


def emit_pause(builder: Builder) -> None:
    """Emit the spin-wait hint."""
    if get_target().is_x86:
        builder.call("llvm.x86.sse2.pause")
    elif get_target().instruction_set == "NEON":
        builder.call("llvm.aarch64.hint", I32(1))  # yield


def _for_each_cache_line(builder: Builder, vector_type: Any) -> Iterator[tuple[int, range]]:
    """Yield the byte offset and lanes of each cache line of an integer vector, with fences between.

    The fences keep LLVM from reordering the accesses, which slows short AVX-512 loops by up to a
    third. Narrower targets are faster without them, and get the whole vector at once.
    """
    itemsize, width = vector_type.element.width // 8, vector_type.count
    is_split = get_target().vector_bytes == CACHE_LINE_BYTES
    step = min(CACHE_LINE_BYTES // itemsize, width) if is_split else width
    for start in range(0, width, step):
        if start:
            builder.ir.fence("seq_cst", "singlethread")  # a compiler barrier, not an instruction
        yield start * itemsize, range(start, start + step)


def load_in_order(builder: Builder, address: Int, vector_type: Any) -> Any:
    return builder.concatenate([
        builder.load(address + offset, ir.VectorType(vector_type.element, len(lanes))).value
        for offset, lanes in _for_each_cache_line(builder, vector_type)
    ])  # fmt: skip


def get_global_constant(builder: Builder, name: str, constant: Any) -> Any:
    """Return the module's private global `name`, which is defined as `constant` on first use."""
    module = builder.ir.module
    if name not in module.globals:
        variable = ir.GlobalVariable(module, constant.type, name)
        variable.initializer, variable.linkage, variable.global_constant = constant, "private", True
    return module.globals[name]


class _VolatileLoad(ir.LoadInstr):  # type: ignore[misc]
    """llvmlite has no volatile loads."""

    def descr(self, buffer: list[str]) -> None:
        super().descr(buffer)
        buffer[-1] = buffer[-1].replace("load", "load volatile", 1)


def load_volatile_constant(builder: Builder, constant: Any) -> Any:
    """Load a scalar `constant` from memory, with a load that LLVM cannot move out of a loop."""
    name = f"fastact_{constant.type}_{constant.constant.hex()}"
    load = builder.ir.load(get_global_constant(builder, name, constant))
    load.__class__ = _VolatileLoad
    return load


def store_in_order(builder: Builder, address: Int, vector: Any) -> None:
    for offset, lanes in _for_each_cache_line(builder, vector.type):
        builder.store(address + offset, builder.shuffle(lanes, vector))


def store_masked(builder: Builder, address: Int, vector: Any, mask: Any) -> None:
    """Store an integer vector. Lanes where `mask` is false access no memory."""
    name = f"llvm.masked.store.{mangle_type(vector.type)}.p0"
    builder.call(name, vector, builder.to_pointer(address), I32(1), mask)


def store_nontemporal(builder: Builder, address: Int, vector: Any) -> None:
    """Store `vector`, bypassing the cache. `address` must be aligned to a cache line."""
    hint = builder.ir.module.add_metadata([I32(1)])
    builder.store(address, vector, get_target().vector_bytes).set_metadata("nontemporal", hint)


def emit_store_fence(builder: Builder) -> None:
    """Make non-temporal stores visible to other threads."""
    if get_target().is_x86:
        builder.call("llvm.x86.sse.sfence")
    else:
        builder.ir.fence("seq_cst")
