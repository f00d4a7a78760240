"""Every built-in program, and helpers that compile many modules in one translation unit."""

from functools import cache

import fastact as fa
from fastact._frontend.definition import DerivativeMode
from fastact.accuracy.ulp import DTYPES
from fastact_kernels.cuda import backend

_BATCH_CHARACTERS = 100_000  # excluding the templates
PROGRAM_START = "\nnamespace fastact::"


def get_program(name, dtype, **options):
    """Return the program of a function such as "gelu.grad", for contiguous arrays of `dtype`."""
    name, _, mode = name.partition(".")
    function = getattr(fa.get(name), mode) if mode else fa.get(name)
    return function.dispatcher.get_default_program(dtype, **options)


def _list_modes(name):
    return [
        mode.attribute
        for mode in DerivativeMode
        if mode is DerivativeMode.VALUE or hasattr(fa.get(name), mode.attribute)
    ]


@cache
def list_programs():
    """Return the programs for arbitrary parameter values, elementwise ones first."""
    programs = [
        get_program(f"{name}.{mode}", dtype, at_defaults=False)
        for name in fa.names() for mode in _list_modes(name) for dtype in DTYPES
    ]  # fmt: skip
    return sorted(programs, key=lambda program: program.is_rowwise)


def list_16_bit_unary_programs():
    return [
        program for program in list_programs()
        if program.dtype.itemsize == 2 and len(program.operands) == 2 and not program.is_rowwise
    ]  # fmt: skip


@cache
def list_sources():
    return [backend.render_source(program) for program in list_programs()]


def list_elementwise_sources():
    """Row programs are omitted, because their source depends on the row length."""
    pairs = zip(list_programs(), list_sources(), strict=True)
    return [source for program, source in pairs if not program.is_rowwise]


def split_into_batches(sources, max_characters=_BATCH_CHARACTERS):
    """Yield lists of consecutive sources that start with the same templates."""
    batch, size = [], 0
    for source in sources:
        templates, _, program = source.partition(PROGRAM_START)
        if batch and (size > max_characters or not batch[0].startswith(templates + PROGRAM_START)):
            yield batch
            batch, size = [], 0
        batch.append(source)
        size += len(program)
    yield batch


def join_sources(batch):
    first, *others = batch
    return first + "".join(source[source.index(PROGRAM_START) :] for source in others)
