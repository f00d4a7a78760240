"""The fast path: run a Python call entirely in generated code, without a Python frame.

A call's *dispatch key* is its options, its arguments' types, and its arrays' dtypes and devices.
Each function has a linked list of cache entries, each of which maps a key to an execution plan.
The list is append-only, so readers need no lock. If no entry has the call's key, or the call fails
the preconditions of every plan that does, it falls back to Python, which adds an entry or raises.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum, auto
from typing import Any

import numpy as np
from llvmlite import ir

from ..llvm import cpython_abi as cpython
from ..llvm.builder import I64, WORD_BYTES, Builder, Int, Variable, native_function
from ..llvm.cpython_abi import PyArray, PyFloat, PyTuple, get_object_symbol
from ..llvm.float_mode import default_float_mode
from ..llvm.structs import Arena, Field, Int64Pointer
from ..threads import MIN_PARALLEL_ELEMENTS
from .abi import NONE, ArrayDescriptor, CallState, PackedPlan, get_max_ndim, get_workspace_size
from .binding import ArgumentBinder, BoundArguments, DispatchKey, NativeSignature, ParameterFlags
from .broadcast import broadcast_inputs, compute_broadcast_strides, compute_output_layout
from .launch import run_plan
from .overlap import find_overlapping_array

MIN_ELEMENTS_TO_RELEASE_GIL = 2**13
MIN_ELEMENTS_FOR_EXACT_OVERLAP = 2**18  # copying a smaller input is faster than the exact test
_REJECTED = 1  # in place of a result; no object has this address


class _Mode(IntEnum):
    """Stored in the low bits of the signature's address."""

    NORMAL = 0
    VALIDATED = auto()  # try one given entry; see `BoundArguments.is_validated`
    TAGS_ONLY = auto()  # return the call's tags as bytes


class CacheEntry(DispatchKey):
    """A dispatch key, its plan, and where that plan's operands are among the call's values."""

    next = Field()
    plan = Field(PackedPlan)
    array_sources = Field(Int64Pointer)  # per array: the index of its value, or NONE to allocate it
    scalar_sources = Field(Int64Pointer)  # per scalar argument: the index of its value
    # Per array: its dtype if `is_numpy`. Otherwise a function `(shape, byte_strides)` that returns
    # `(array, address)`; the strides are empty for C order.
    allocators = Field(Int64Pointer)
    is_numpy = Field()
    output_count = Field()
    returns_tuple = Field()
    pool_ready_flag = Field(Int64Pointer)  # whether the thread pool has started; null on a GPU
    # `validator(value, row_length)` is called before anything is written, unless it is null or
    # rows are shorter than `min_validated_length`.
    validator = Field()
    validated_source = Field()
    min_validated_length = Field()


class _CallEmitter:
    """Emits the stages of `_try_entry`."""

    def __init__(self, builder: Builder, entry: CacheEntry, arguments: BoundArguments) -> None:
        self.builder, self.entry, self.arguments = builder, entry, arguments
        self.plan, self.values = entry.plan, arguments.values
        plan, max_ndim = self.plan, get_max_ndim(self.plan, arguments.max_ndim)
        self.input_count, self.array_count = plan.input_count, plan.array_count
        self.max_ndim, self.is_validated = max_ndim, arguments.is_validated.not_equals(0)
        self.is_on_cpu = entry.pool_ready_flag.address.not_equals(0)
        # One stack allocation: the scalar arguments, each array's object, and new arrays' layouts.
        size = plan.scalar_argument_count + self.array_count * (max_ndim * 2 + 1)
        self.scalars = Int64Pointer.alloca(builder, size)
        self.objects = self.scalars.advance(plan.scalar_argument_count)
        self.call = CallState.alloca(builder).set(
            arrays=ArrayDescriptor.alloca(builder, plan.buffers_length), max_ndim=max_ndim,
            scalar_arguments=self.scalars, axes=arguments.axes, axis_count=arguments.axis_count,
            chunk_count=arguments.chunk_count,
            workspace=Int64Pointer.alloca(builder, get_workspace_size(plan, max_ndim)),
        )  # fmt: skip
        self.addresses = plan.address, self.call.address

    def emit_read_inputs(self) -> None:
        with self.builder.for_range(0, self.input_count) as k:
            self._emit_copy_descriptor(k)
        with self.builder.for_range(0, self.plan.scalar_argument_count) as k:
            value = self.values[self.entry.scalar_sources[k]]
            self.scalars[k] = self._emit_unbox_float(value.object)

    def _emit_copy_descriptor(self, index: Int) -> Any:
        """Describe array `index` from the value that the caller passed. Return that object."""
        value = self.values[self.entry.array_sources[index]]
        self.call.arrays[index].set(
            start=value.start, ndim=value.ndim, shape=value.shape, strides=value.strides
        )
        return value.object

    def _emit_unbox_float(self, address: Int) -> Any:
        builder, number = self.builder, PyFloat(address)

        def emit_conversion() -> Any:
            with default_float_mode(builder):
                value = cpython.call(builder, "PyFloat_AsDouble", address, returns=ir.DoubleType())
            builder.return_if(cpython.call(builder, "PyErr_Occurred").not_equals(0), _REJECTED)
            return builder.ir.bitcast(value.value, I64)

        return builder.if_else(number.has_exact_type(float), lambda: number.bits, emit_conversion)

    def emit_checks(self) -> None:
        """Return early if the plan rejects the call, or if the validator raises."""
        builder, entry, call = self.builder, self.entry, self.call
        builder.return_if(broadcast_inputs(*self.addresses).not_equals(0), _REJECTED)
        is_parallel = self.is_on_cpu & (call.element_count >= MIN_PARALLEL_ELEMENTS)
        with builder.if_then(is_parallel & ~self.is_validated):  # only Python can start the pool
            builder.return_if(entry.pool_ready_flag[0].equals(0), _REJECTED)
        with builder.if_then(entry.validator.not_equals(0)):
            row_length = Variable(builder, 1)
            with builder.for_range(0, call.ndim) as axis:
                is_reduced = call.reduction_axes.has_bit(axis)
                row_length.set(row_length * builder.select(is_reduced, call.shape[axis], 1))
            with builder.if_then(row_length >= entry.min_validated_length):
                value = cpython.incref(self.values[entry.validated_source].object)
                result = cpython.call_object(entry.validator, [value, cpython.box_int(row_length)])
                builder.return_if(result.equals(0), 0)
                cpython.decref(result)

    def emit_acquire_output(self, index: Int) -> Int:
        """Return a new reference to an output or temporary, or null with an exception set."""
        self.objects[index] = reference = self.builder.if_else(
            self.entry.array_sources[index] >= 0,
            lambda: cpython.incref(self._emit_copy_descriptor(index)),
            lambda: self._emit_allocate(index),
        )
        return self.builder.to_int(reference)

    def _emit_allocate(self, index: Int) -> Int:
        builder, array = self.builder, self.call.arrays[index]
        storage = self.objects.advance(self.array_count + index * self.max_ndim * 2)
        array.set(shape=storage, strides=storage.advance(self.max_ndim))
        is_permuted = compute_output_layout(*self.addresses, index)
        allocator, reference = self.entry.allocators[index], Variable(builder, 0)

        def emit_numpy_allocation() -> None:
            with builder.if_then(array.ndim > 0):
                shape, strides = array.shape.address, array.strides.address * is_permuted
                reference.set(cpython.new_array(allocator, array.ndim, shape, strides))
                with builder.if_then(reference.not_equals(0)):
                    array.start = PyArray(reference).data
            # A 0-d output is written over its unused shape, and None marks it for `emit_result`.
            with builder.if_then(array.ndim.equals(0)):
                reference.set(cpython.incref(builder.to_int(get_object_symbol(None))))
                array.start = array.shape

        def box_ints(values: Int64Pointer, count: Int) -> Int:
            return cpython.new_tuple(builder, count, lambda k: cpython.box_int(values[k]))

        def emit_allocator_call() -> None:
            shape = box_ints(array.shape, array.ndim)
            strides = box_ints(array.strides, array.ndim * is_permuted)
            pair = PyTuple(cpython.call_object(allocator, (shape, strides)))
            with builder.if_then(pair.address.not_equals(0)):
                reference.set(cpython.incref(pair.items[0]))
                array.start = cpython.unbox_int(pair.items[1])
                cpython.decref(pair.address)

        is_numpy = self.entry.is_numpy.not_equals(0)
        builder.if_else(is_numpy, emit_numpy_allocation, emit_allocator_call)
        return reference.get()

    def emit_check_output(self, index: Int, reject_if: Callable[[Int], None]) -> None:
        """Check an output's shape, and that an `out` argument overlaps no earlier operand."""
        builder, call, sources = self.builder, self.call, self.entry.array_sources
        reject_if(compute_broadcast_strides(*self.addresses, index).not_equals(0))
        with builder.if_then((sources[index] >= 0) & ~self.is_validated):
            other = find_overlapping_array(*self.addresses, index)
            with builder.if_then(other >= 0, likely=False):
                # If they start at the same address, Python may find an in-place plan instead.
                is_shifted = call.arrays[other].start.not_equals(call.arrays[index].start)
                is_small = call.element_count < MIN_ELEMENTS_FOR_EXACT_OVERLAP
                with builder.if_then(is_shifted & is_small & (other < self.input_count)):
                    self.arguments.overlapping_input = self.values[sources[other]].object
            reject_if(other >= 0)

    def emit_run(self) -> Int:
        """Run the kernels, without the GIL if they are long. Return 0 on success."""
        builder, thread_state = self.builder, Variable(self.builder, 0)
        is_long = self.call.element_count >= MIN_ELEMENTS_TO_RELEASE_GIL
        with builder.if_then(self.is_on_cpu & is_long):
            thread_state.set(cpython.call(builder, "PyEval_SaveThread"))
        status = run_plan(*self.addresses)
        with builder.if_then(thread_state.not_equals(0)):
            cpython.call(builder, "PyEval_RestoreThread", thread_state)
        return status

    def emit_result(self) -> Any:
        """Return a new reference to the output, or to a tuple of the outputs."""
        builder, entry = self.builder, self.entry

        def box_output(position: Int) -> Int:
            k = self.input_count + position
            return builder.to_int(builder.if_else(
                self.objects[k].equals(get_object_symbol(None)),
                lambda: cpython.call(
                    builder, "PyArray_Scalar", self.call.arrays[k].start, entry.allocators[k], 0
                ),
                lambda: cpython.incref(self.objects[k]),
            ))  # fmt: skip

        return builder.if_else(
            entry.returns_tuple.not_equals(0),
            lambda: cpython.new_tuple(builder, entry.output_count, box_output),
            lambda: box_output(builder.to_int(0)),
        )


@native_function
def _try_entry(builder: Builder, entry_address: Int, arguments_address: Int) -> Int:
    """Return the call's result, null with an exception set, or `_REJECTED`."""
    emitter = _CallEmitter(builder, CacheEntry(entry_address), BoundArguments(arguments_address))
    emitter.emit_read_inputs()
    emitter.emit_checks()
    # From here on, `objects[input_count:acquired]` are owned references, so nothing returns early.
    result, acquired = Variable(builder, _REJECTED), Variable(builder, emitter.input_count)
    with builder.breakable_block() as break_if:
        with builder.while_loop(lambda: acquired < emitter.array_count):
            index = acquired.get()
            has_failed = emitter.emit_acquire_output(index).equals(0)
            acquired.set(index + 1)
            result.set(builder.select(has_failed, 0, result))
            break_if(has_failed)
            emitter.emit_check_output(index, break_if)
        status = emitter.emit_run()
        result.set(0)
        break_if(status.not_equals(0))
        result.set(emitter.emit_result())
    with builder.for_range(emitter.input_count, acquired) as k:
        cpython.decref(emitter.objects[k])
    return result


def _emit_fallback(binder: ArgumentBinder, on_miss: Int, args: Int, kwargs: Int) -> Int:
    """Forward the call to `on_overlap` if a copy of one input would suffice, else to `on_miss`."""
    builder, on_overlap = binder.builder, binder.signature.on_overlap
    with builder.if_then(cpython.call(builder, "PyErr_Occurred").not_equals(0)):
        # Python will reproduce an error with a better message, but not a KeyboardInterrupt.
        error_type = get_object_symbol(Exception)
        is_error = cpython.call_predicate(builder, "PyErr_ExceptionMatches", error_type)
        builder.return_if(~is_error, 0)
        cpython.call(builder, "PyErr_Clear")
    overlapping = binder.arguments.overlapping_input
    with builder.if_then(overlapping.not_equals(0) & on_overlap.not_equals(0)):
        keywords = builder.select(kwargs.equals(0), get_object_symbol(None), kwargs)
        arguments = overlapping, args, keywords
        builder.emit_return(cpython.call_object(on_overlap, [*map(cpython.incref, arguments)]))
    return cpython.call(builder, "PyObject_Call", on_miss, args, kwargs)


@native_function
def _dispatch_call(builder: Builder, closure_address: Int, args: Int, kwargs: Int) -> Int:
    """The C function behind every `EntryPoint` callable."""
    closure = PyTuple(closure_address).items  # signature + mode, on_miss, arena, [entry]
    address_and_mode, on_miss = cpython.unbox_int(closure[0]), closure[1]
    signature = NativeSignature(address_and_mode & -WORD_BYTES)
    mode = address_and_mode & WORD_BYTES - 1
    binder, result = ArgumentBinder(builder, signature), Variable(builder, _REJECTED)
    binder.arguments.is_validated = mode
    with builder.breakable_block() as break_if:
        binder.emit_bind(PyTuple(args), kwargs, break_if)
        with builder.if_then(mode.equals(_Mode.TAGS_ONLY), likely=False):
            tags = binder.tags.address, binder.value_count * WORD_BYTES
            result.set(cpython.call(builder, "PyBytes_FromStringAndSize", *tags))
            break_if(mode.equals(_Mode.TAGS_ONLY))
        link, is_validated = Variable(builder, signature.cache_head), mode.equals(_Mode.VALIDATED)
        validated_entry = Variable(builder, 0)
        with builder.if_then(is_validated):
            validated_entry.set(cpython.unbox_int(closure[3]))
        with builder.while_loop(lambda: result.equals(_REJECTED)):
            entry = CacheEntry(builder.load_acquire(link))
            break_if(entry.address.equals(0))
            link.set(entry.address + CacheEntry.next.offset)
            is_candidate = ~is_validated | entry.address.equals(validated_entry)
            with builder.if_then(is_candidate), builder.if_then(binder.emit_key_match(entry)):
                result.set(_try_entry(entry.address, binder.arguments.address))
                with builder.if_then(result.equals(_REJECTED)):
                    break_if(cpython.call(builder, "PyErr_Occurred").not_equals(0))
    binder.emit_release()
    builder.return_if(result.not_equals(_REJECTED), result, likely=True)
    return _emit_fallback(binder, on_miss, args, kwargs)


class EntryPoint:
    """One function's cache entries, and `call`, the built-in function that runs its fast path.

    `array_types` maps each array class other than ndarray to `READ_AS_NDARRAY`,
    `CONVERT_WITH_NUMPY` or the address of a reader (`array_reader.py`). If that address is 0, every
    call falls back.

    The fallback is `on_miss(*args, **kwargs)`, or `on_overlap(array, args, kwargs)` if `out`
    partly overlaps the small input `array`.
    """

    def __init__(
        self, flags: Sequence[ParameterFlags], positional_count: int, keywords: Mapping[str, int],
        defaults: Mapping[int, Any], array_types: dict[type, Any], on_miss: Callable[..., Any],
        on_overlap: Callable[[Any, tuple[Any, ...], dict[str, Any] | None], Any],
    ) -> None:  # fmt: skip
        arena = self._arena = Arena()
        self._tail_link = arena.new_zeros(1)
        self._entry_addresses: dict[tuple[Any, ...], int] = {}
        self._signature = arena.new_struct(
            NativeSignature, parameter_count=len(flags), positional_count=positional_count,
            flags=arena.new_array(flags), defaults=self._pack_objects(defaults, len(flags)),
            keywords=arena.keep_alive(dict(keywords)), array_types=arena.keep_alive(array_types),
            on_overlap=arena.keep_alive(on_overlap), cache_head=self._tail_link,
        )  # fmt: skip
        self.call = self._create_callable(self._signature.address, on_miss)
        self.compute_tags = self._create_callable(self._signature.address + _Mode.TAGS_ONLY)

    def _create_callable(
        self, address_and_mode: int, on_miss: Callable[..., Any] | None = None, *entry: int
    ) -> Callable[..., Any]:
        closure = address_and_mode, on_miss or _raise_rejected, self._arena, *entry
        return cpython.create_builtin(_dispatch_call.address, *closure)

    def _pack_objects(self, objects: Mapping[int, Any], count: int) -> Int64Pointer:
        addresses = {index: self._arena.keep_alive(value) for index, value in objects.items()}
        return self._arena.new_array(addresses.get(index, 0) for index in range(count))

    def create_validated_call(self, entry_addresses: Sequence[int]) -> Callable[..., Any]:
        """Return a callable that tries only these entries, in order, and skips the overlap test.

        Another entry could accept the call too, but overwrite an input before reading it.
        """
        call: Callable[..., Any] = _raise_rejected
        for address in reversed(entry_addresses):
            call = self._create_callable(self._signature.address + _Mode.VALIDATED, call, address)
        return call

    def create_unary_call(
        self, array_types: dict[type, Any], on_miss: Callable[..., Any]
    ) -> Callable[..., Any]:
        """Return a callable that shares this cache, but accepts only one positional argument."""
        arena, full = self._arena, self._signature
        signature = arena.new_struct(
            NativeSignature, parameter_count=full.parameter_count, positional_count=1,
            flags=full.flags, defaults=full.defaults, keywords=arena.keep_alive({}),
            array_types=arena.keep_alive(array_types), cache_head=full.cache_head,
        )  # fmt: skip
        return self._create_callable(signature.address, on_miss)

    def add_entry(
        self, tags: bytes, options: Mapping[int, Any], plan: PackedPlan, *, keep_alive: Any,
        array_sources: Sequence[int | None], scalar_sources: Sequence[int],
        allocators: Sequence[Any], validator: Callable[[Any, int], None] | None, **int_fields: int,
    ) -> int:  # fmt: skip
        """Append a `CacheEntry` unless an equal one exists, and return its address.

        `keep_alive` must own whatever `plan` and `tags` point to. The other arguments are the
        entry's fields. Only one thread at a time may call this.
        """
        key, arena = (tags, plan.address, *map(repr, options.values())), self._arena
        if key not in self._entry_addresses:
            tag_list = np.frombuffer(tags, np.int64).tolist()
            arena.keep_alive(keep_alive)
            entry = arena.new_struct(
                CacheEntry, value_count=len(tag_list), tags=arena.new_array(tag_list), plan=plan,
                options=self._pack_objects(options, len(tag_list)),
                array_sources=arena.new_array(NONE if k is None else k for k in array_sources),
                scalar_sources=arena.new_array(scalar_sources),
                allocators=arena.new_array(map(arena.keep_alive, allocators)),
                validator=arena.keep_alive(validator) if validator else 0, **int_fields,
            )  # fmt: skip
            self._entry_addresses[key] = entry.address
            self._tail_link[0] = entry  # publishes it to other threads
            self._tail_link = Int64Pointer(entry.address + CacheEntry.next.offset)
        return self._entry_addresses[key]


def _raise_rejected(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("internal error: fastact's planner rejected a call that passed validation")
