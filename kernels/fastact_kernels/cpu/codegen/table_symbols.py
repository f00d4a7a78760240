"""Name look-up tables by their contents, so that cached kernels can refer to them."""

import hashlib
from typing import Any

import numpy as np

from ...llvm.symbols import Symbol, define_namespace

Table = np.ndarray[Any, Any]

# By name. Never evicted, because loaded kernels contain the tables' addresses.
_tables: dict[str, Table] = {}


def register_table(table: Table) -> str:
    """Return a digest of `table`, and make symbols that contain it resolvable."""
    digest = hashlib.sha256(f"{table.dtype.name}{table.shape}".encode() + table.tobytes())
    _tables.setdefault(name := digest.hexdigest(), table)
    return name


def _resolve_table(name: str) -> int:
    if name not in _tables:
        _tables[name] = np.stack([_tables[column] for column in name.split("_")], axis=1)
    return _tables[name].ctypes.data


_create_symbol = define_namespace("table", _resolve_table)


def get_table_symbol(*columns: Table) -> Symbol:
    """Several columns are interleaved, so that one load fetches a value and its derivative."""
    return _create_symbol("_".join(map(register_table, columns)))
