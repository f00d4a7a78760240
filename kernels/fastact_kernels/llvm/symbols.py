"""Symbols: names for addresses that differ between processes, which the loader resolves.

Machine code that refers to Python objects, C functions and tables only by symbol is valid in any
process, so it can be cached on disk.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding, ir

_PREFIX = "fastact:"
_EMBEDDED_ADDRESS_MARKER = "fastact.embedded_address"
# From the base of a position-dependent executable to the limit of five-level paging.
_MIN_ADDRESS, _MAX_ADDRESS = 2**22, 2**57
_resolvers: dict[str, Callable[[str], int]] = {}


class Symbol(NamedTuple):
    """An operand for `Builder`. Its value is an address that is constant within a process."""

    name: str

    def bind(self) -> None:
        """Give LLVM's loader the address. Raise KeyError if this process does not define it."""
        namespace, _, argument = self.name.removeprefix(_PREFIX).partition(":")
        binding.add_symbol(self.name, _resolvers[namespace](argument))

    def declare(self, module: Any) -> Any:
        """Return the address as a 64-bit constant of `module`."""
        if self.name not in module.globals:
            self.bind()
            # With a size of 0, LLVM assumes nothing about the object's extent or its aliases.
            ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), self.name)
        return module.globals[self.name].ptrtoint(ir.IntType(64))


def define_namespace(namespace: str, resolve: Callable[[str], int]) -> Callable[[str], Symbol]:
    """Return a function from `argument` to the symbol whose address is `resolve(argument)`."""
    _resolvers[namespace] = resolve
    return lambda argument: Symbol(f"{_PREFIX}{namespace}:{argument}")


def define_symbol(name: str, get_address: Callable[[], int]) -> Symbol:
    return define_namespace(name, lambda _: get_address())("")


def list_symbols(module: Any) -> list[Symbol]:
    return [Symbol(name) for name in module.globals if name.startswith(_PREFIX)]


def record_constant(module: Any, value: int) -> None:
    """Mark `module` if `value` may be an address: it is in range, and is not a bit mask."""
    is_mask = (value + (value & -value)) & value == 0
    may_be_address = _MIN_ADDRESS <= value < _MAX_ADDRESS and not is_mask
    if may_be_address and not has_embedded_address(module):
        ir.GlobalVariable(module, ir.IntType(8), _EMBEDDED_ADDRESS_MARKER)


def has_embedded_address(module: Any) -> bool:
    return _EMBEDDED_ADDRESS_MARKER in module.globals
