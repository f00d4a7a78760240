"""A layer over llvmlite's `IRBuilder` that makes code generators read like ordinary Python.

Operators on an `Int` emit instructions, and `Builder`'s context managers emit control flow:

    @native_function
    def sum_range(builder, stop):
        total = Variable(builder, 0)
        with builder.for_range(0, stop) as index:
            total.set(total + index)
        return total

A word is a 64-bit integer. Addresses, arguments and return values are all words. Pass an address
that is known at compile time as a `Symbol`: code that embeds one as a number is not cached.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from ..locking import locked_cache
from .jit import CompiledFunction, compile_ir
from .symbols import Symbol, define_symbol, record_constant

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
WORD_BYTES = 8
type _Branch = Callable[[], Any]


def _make_operator(instruction: str, *predicate: str) -> Callable[[Int, Int | int | Symbol], Int]:
    def method(self: Int, other: Int | int | Symbol) -> Int:
        emit = getattr(self.builder.ir, instruction)
        return Int(self.builder, emit(*predicate, self.value, self.builder.to_llvm(other)))

    return method


class Int:
    """A run-time integer, address or condition.

    The operators are signed and agree with Python's, except that they wrap on overflow. `udiv` and
    `urem` equal `//` and `%` for non-negative operands and skip the sign correction, so hot paths
    use them. Compare with `equals` and `not_equals`: `==` is Python's object identity.
    """

    def __init__(self, builder: Builder, value: Any) -> None:
        self.builder, self._value = builder, value

    @property
    def value(self) -> Any:
        return self._value

    __add__ = __radd__ = _make_operator("add")
    __sub__ = _make_operator("sub")
    __mul__ = __rmul__ = _make_operator("mul")
    __and__ = _make_operator("and_")
    __or__ = _make_operator("or_")
    __lshift__ = _make_operator("shl")
    __rshift__ = _make_operator("ashr")
    __lt__ = _make_operator("icmp_signed", "<")
    __le__ = _make_operator("icmp_signed", "<=")
    __gt__ = _make_operator("icmp_signed", ">")
    __ge__ = _make_operator("icmp_signed", ">=")
    equals = _make_operator("icmp_signed", "==")
    not_equals = _make_operator("icmp_signed", "!=")
    udiv = _make_operator("udiv")
    urem = _make_operator("urem")
    lshr = _make_operator("lshr")  # shifts in zeros
    _sdiv = _make_operator("sdiv")

    def __floordiv__(self, divisor: Int | int) -> Int:
        # sdiv truncates. That rounded up if the remainder's sign is opposite to the divisor's.
        quotient = self._sdiv(divisor)
        remainder = self - quotient * divisor
        is_positive = self.builder.to_int(divisor) > 0
        rounded_up = self.builder.select(is_positive, remainder < 0, remainder > 0)
        return quotient - rounded_up.zero_extend()

    def __mod__(self, divisor: Int | int) -> Int:
        return self - self // divisor * divisor

    def __rlshift__(self, number: int) -> Int:
        return self.builder.to_int(number) << self

    def __abs__(self) -> Int:
        return self.builder.max(self, -self)

    def __neg__(self) -> Int:
        return Int(self.builder, self.builder.ir.neg(self.value))

    def __invert__(self) -> Int:
        return Int(self.builder, self.builder.ir.not_(self.value))

    def __bool__(self) -> bool:
        raise TypeError("an Int has no value until run time; branch with Builder.if_then()")

    def has_bit(self, index: Int | int) -> Int:
        return (self.lshr(index) & 1).not_equals(0)

    def count_trailing_zeros(self) -> Int:
        """The result is undefined for 0."""
        return Int(self.builder, self.builder.ir.cttz(self.value, I1(1)))

    def count_leading_zeros(self) -> Int:
        return Int(self.builder, self.builder.ir.ctlz(self.value, I1(0)))

    def zero_extend(self) -> Int:
        """Convert a condition or a narrow unsigned integer to a word."""
        return Int(self.builder, self.builder.ir.zext(self.value, I64))


def ceil_divide[T: (int, Int)](dividend: T, divisor: T | int) -> T:
    """Both must be non-negative."""
    total = dividend + divisor - 1
    return total.udiv(divisor) if isinstance(total, Int) else total // divisor


class Variable(Int):
    """A mutable local of any LLVM type. Every use reloads it; `get` returns a snapshot."""

    def __init__(self, builder: Builder, initial: Any) -> None:
        self.builder, initial = builder, builder.to_llvm(initial)
        with builder.ir.goto_entry_block():
            self._slot = builder.ir.alloca(initial.type)
        self.set(initial)

    @property
    def value(self) -> Any:
        return self.builder.ir.load(self._slot)

    def get(self) -> Int:
        return Int(self.builder, self.value)

    def set(self, value: Any) -> None:
        self.builder.ir.store(self.builder.to_llvm(value), self._slot)


class Builder:
    """Emits the body of one function. `ir` is the underlying llvmlite `IRBuilder`."""

    def __init__(self, ir_builder: Any) -> None:
        self.ir = ir_builder

    @classmethod
    def for_function(cls, function: Any) -> Builder:
        """Start the body of an empty LLVM function. Its entry block is reserved for allocas."""
        ir_builder = ir.IRBuilder(function.append_basic_block("locals"))
        start = function.append_basic_block("start")
        ir_builder.branch(start)
        ir_builder.position_at_end(start)
        return cls(ir_builder)

    def to_llvm(self, operand: Any) -> Any:
        """Convert an `Int`, `Symbol` or integer to an LLVM value. Other operands pass through."""
        if isinstance(operand, Int):
            return operand.value
        if isinstance(operand, Symbol):
            return operand.declare(self.ir.module)
        if isinstance(operand, int):
            record_constant(self.ir.module, int(operand))
            return I64(int(operand))
        return operand

    def to_int(self, operand: Any) -> Int:
        return Int(self, self.to_llvm(operand))

    def to_pointer(self, address: Int, llvm_type: Any = I8) -> Any:
        return self.ir.inttoptr(address.value, llvm_type.as_pointer())

    def select(self, condition: Int, if_true: Any, if_false: Any) -> Int:
        operands = self.to_llvm(if_true), self.to_llvm(if_false)
        return Int(self, self.ir.select(condition.value, *operands))

    def min(self, a: Int, b: Any) -> Int:
        return self.select(a < b, a, b)

    def max(self, a: Int, b: Any) -> Int:
        return self.select(a > b, a, b)

    def load(self, address: Int, llvm_type: Any = I64) -> Int:
        return Int(self, self.ir.load(self.to_pointer(address, llvm_type), align=1))

    def load_acquire(self, address: Int) -> Int:
        """Atomically load a word that another thread may have published."""
        return Int(self, self.ir.load_atomic(self.to_pointer(address, I64), "acquire", WORD_BYTES))

    def store(self, address: Int, value: Any, align: int = 1) -> Any:
        value = self.to_llvm(value)
        return self.ir.store(value, self.to_pointer(address, value.type), align=align)

    def memset(self, address: Int, byte_count: Int, byte: int = 0) -> None:
        self.call("llvm.memset.p0.i64", self.to_pointer(address), I8(byte), byte_count, I1(0))

    def memcpy(self, destination: Int, source: Int, byte_count: Int) -> None:
        pointers = self.to_pointer(destination), self.to_pointer(source)
        self.call("llvm.memcpy.p0.p0.i64", *pointers, byte_count, I1(0))

    def alloca(self, byte_count: Int | int) -> Int:
        """Allocate stack memory until the function returns. A constant size is 64-byte aligned."""
        if isinstance(byte_count, Int):
            memory = self.ir.alloca(I8, byte_count.value)
            memory.align = 16
            return Int(self, self.ir.ptrtoint(memory, I64))
        with self.ir.goto_entry_block():
            memory = self.ir.alloca(ir.ArrayType(I8, byte_count))
            memory.align = 64
            return Int(self, self.ir.ptrtoint(memory, I64))

    def shuffle(self, lanes: Sequence[Any], vector: Any, second: Any = None) -> Any:
        """Select `lanes` from the concatenation of `vector` and `second`."""
        indices = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.ir.shuffle_vector(vector, vector if second is None else second, indices)

    def concatenate(self, vectors: Sequence[Any]) -> Any:
        """Join equally wide vectors. Their count must be a power of two."""
        while len(vectors) > 1:
            lanes = range(2 * vectors[0].type.count)
            vectors = [self.shuffle(lanes, *vectors[k : k + 2]) for k in range(0, len(vectors), 2)]
        return vectors[0]

    def split(self, vector: Any, width: int) -> list[Any]:
        """Split `vector` into consecutive vectors of `width` lanes."""
        starts = range(0, vector.type.count, width)
        return [self.shuffle(range(start, start + width), vector) for start in starts]

    def call(self, function: Any, *arguments: Any, returns: Any = None) -> Any:
        """Call `function`: an address, or the name of an LLVM intrinsic or a C function."""
        values = [self.to_llvm(argument) for argument in arguments]
        signature = ir.FunctionType(returns or ir.VoidType(), [value.type for value in values])
        if isinstance(function, str):
            module = self.ir.module
            callee = module.globals.get(function) or ir.Function(module, signature, function)
        else:
            callee = self.to_pointer(self.to_int(function), signature)
        return self.ir.call(callee, values)

    def emit_return(self, result: Any) -> None:
        self.ir.ret(self.to_llvm(result))

    def return_if(self, condition: Int, result: Any, likely: bool = False) -> None:
        with self.if_then(condition, likely):
            self.emit_return(result)

    def return_if_error(self, status: Int) -> None:
        """Return `status` if it is not 0."""
        self.return_if(status.not_equals(0), status)

    @contextmanager
    def if_then(self, condition: Int, likely: bool | None = None) -> Iterator[None]:
        with self.ir.if_then(condition.value, likely):
            yield

    def if_else(
        self, condition: Int, emit_then: _Branch, emit_else: _Branch, likely: bool | None = None
    ) -> Any:
        """Emit both branches. If the callbacks return values, return their phi node."""
        incoming = []
        with self.ir.if_else(condition.value, likely) as branches:
            for branch, emit in zip(branches, (emit_then, emit_else), strict=True):
                with branch:
                    incoming.append((self.to_llvm(emit()), self.ir.block))
        if incoming[0][0] is None or incoming[0][0].type == ir.VoidType():
            return None
        phi = self.ir.phi(incoming[0][0].type)
        for value, block in incoming:
            phi.add_incoming(value, block)
        return phi

    @contextmanager
    def breakable_block(self) -> Iterator[Callable[[Int], None]]:
        """Yield `break_if(condition)`, which jumps to the end of the `with` block."""
        end = self.ir.append_basic_block("end")

        def break_if(condition: Int) -> None:
            with self.if_then(condition):
                self.ir.branch(end)

        yield break_if
        if not self.ir.block.is_terminated:
            self.ir.branch(end)
        self.ir.position_at_end(end)

    @contextmanager
    def while_loop(self, emit_condition: Callable[[], Int]) -> Iterator[None]:
        test, body, done = map(self.ir.append_basic_block, ("test", "body", "done"))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(emit_condition().value, body, done)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(done)

    @contextmanager
    def for_range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Int]:
        """Loop over `range(start, stop, step)`. `step` must be positive."""
        counter = Variable(self, start)
        with self.while_loop(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)


def compile_function(
    name: str, argument_count: int, emit_body: Callable[..., Int | None], is_permanent: bool = True,
    cache_key: str | None = None,
) -> CompiledFunction:  # fmt: skip
    """Compile `emit_body(builder, *arguments)`. The function returns its result, or 0 for None.

    `compile_ir` describes the other parameters.
    """

    def emit(function: Any) -> None:
        builder = Builder.for_function(function)
        result = emit_body(builder, *(Int(builder, argument) for argument in function.args))
        builder.emit_return(0 if result is None else result)

    return compile_ir(name, argument_count, emit, is_permanent, cache_key)


class native_function:
    """Decorate `emit_body(builder, *arguments)` to compile it once, on first use.

    Calling the decorated object, without `builder`, emits a call to the compiled function.
    Generated code takes its address from `symbol`, and Python from `address`.
    """

    def __init__(self, emit_body: Callable[..., Int | None]) -> None:
        name, argument_count = emit_body.__name__.strip("_"), emit_body.__code__.co_argcount - 1
        path = f"{emit_body.__module__}.{emit_body.__qualname__}"
        # The name determines the code only for a top-level function that the source digest covers.
        key = path if path.startswith("fastact_kernels.") and "<" not in path else None
        self._compile = locked_cache(
            lambda: compile_function(name, argument_count, emit_body, cache_key=key)
        )
        self.symbol = define_symbol(key or f"{path}.{id(self)}", lambda: self.address)

    @property
    def address(self) -> int:
        return self._compile().address

    def __call__(self, first: Int, *others: Int | int) -> Int:
        builder = first.builder
        return builder.to_int(builder.call(self.symbol, first, *others, returns=I64))
