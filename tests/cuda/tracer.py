"""Count the instructions that a block issues, by stepping through a kernel's SASS.

Only integer values are tracked, because they control the loops. A value loaded from an array is
*unknown*. A branch on an unknown value is taken only if it skips a slow path. A warp is assumed to
issue an instruction as often as its busiest thread reaches it, even if the predicate is false. The
result estimates work, not latency.
"""

import re
from collections import Counter
from contextlib import suppress
from functools import cache, reduce
from itertools import takewhile

import numpy as np

WARP, WORD_BYTES = 32, 0xFFFFFFFF
_PARAMS_OFFSET = 0x210  # in sm_90's constant bank, which starts with the block and grid sizes
_LINE = re.compile(r"^(\.L_x_\d+):|\*/\s+(?:@(\S+) )?([A-Z][\w.]+) ?(.*?) ?;", re.MULTILINE)
_ADDRESS = re.compile(r"\[(R\d+)\.64(?:\+(-?0x\w+))?\]")
_REGISTER = re.compile(r"(U?[RP])(\d+)")
_COMPARISONS = {
    "EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal, "GT": np.greater,
    "GE": np.greater_equal,
}  # fmt: skip
_UNKNOWN_RESULT = {"LDG", "LDS", "LDL", "MUFU", "SHFL", "I2F", "I2FP", "VOTE", "VOTEU", "SYNCS"}
_WITHOUT_RESULT = {
    *("BAR", "BREAK", "BSSY", "BSYNC", "CALL", "DEPBAR", "LDGDEPBAR", "LDGSTS", "NOP", "STG"),
    *("STS", "WARPSYNC", "YIELD", "CCTL", "STAS", "UCGABAR_ARV", "UCGABAR_WAIT", "FENCE"),
    *("STL", "MEMBAR", "ERRBAR", "CGAERRBAR"),
}


class _UnknownValueError(Exception):
    pass


def _to_signed(word):
    return (word ^ 2**31) - 2**31


def _apply_truth_table(table, a, b, c):
    rows = [k for k in range(8) if table >> k & 1]
    minterms = ((a if k & 4 else ~a) & (b if k & 2 else ~b) & (c if k & 1 else ~c) for k in rows)
    return reduce(np.bitwise_or, minterms, a & 0)


@cache
def _offset_register(register, k=1):
    return _REGISTER.sub(lambda parts: f"{parts[1]}{int(parts[2]) + k}", register)


@cache
def get_access_bytes(opcode):
    sizes = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
    return next((sizes[part] for part in opcode.split(".") if part in sizes), 4)


@cache
def _parse_sass(code):
    instructions, labels = [], {}
    for label, guard, opcode, operands in _LINE.findall(code):
        if label:
            labels[f"`({label})"] = len(instructions)
        else:
            instructions.append((guard or "PT", opcode, operands.replace(".reuse", "").split(", ")))
    return instructions, labels


@cache
def _avoids_slow_path(code, branch, target):
    """Whether a branch skips the code for an extreme divisor, or that after `enter_slow_path`."""
    instructions, _ = _parse_sass(code)
    skipped = [opcode for _, opcode, _ in instructions[branch + 1 : target]]
    first_block = takewhile(lambda opcode: not opcode.startswith(("BRA", "EXIT")), skipped)
    return "PMTRIG" in first_block or (len(skipped) < 10 and "CALL.REL.NOINC" in skipped)


class BlockTrace:
    """`issued` counts opcodes, once per lane of a warp. `executed` omits idle lanes."""

    def __init__(self, code, params, threads, grid, index):
        sizes = np.array([threads, 1, 1, *grid, 1], "<u4").tobytes()
        self._constants = sizes.ljust(_PARAMS_OFFSET, b"\0") + params
        self._special = {"SR_TID.X": np.arange(threads), "SR_CTAID.X": index[0]}
        self._special |= {"SR_CTAID.Y": index[1], "SR_CgaCtaId": 0}
        self.loads = []  # from global memory: the addresses, and the access size
        self._registers = {}  # −1 where unknown
        self.issued, self.executed = Counter(), Counter()
        instructions, labels = _parse_sass(code)
        counters, end = np.zeros(threads, int), len(instructions)
        visits = np.zeros((end, threads), int)
        while (
            counter := counters.min()
        ) < end:  # advance the threads with the lowest program counter
            guard, opcode, operands = instructions[counter]
            self._active = counters == counter
            visits[counter] += self._active
            assert visits[counter].max() < 10_000, "a loop depends on an unknown"
            counters[self._active] += 1
            if opcode.startswith("BRA"):
                target = labels[operands[-1]]
                is_likely = _avoids_slow_path(code, counter, target)
                counters[
                    self._find_branching_threads(opcode, [guard, *operands[:-1]], is_likely)
                ] = target
            elif opcode == "EXIT":
                counters[self._find_branching_threads(opcode, [guard], False)] = end
            else:
                self._step(guard, opcode, operands)
        by_warp = visits.reshape(end, -1, WARP).max(2).sum(1)
        for (_, opcode, _), count in zip(instructions, by_warp, strict=True):
            self.issued[opcode] += WARP * int(count)

    def _find_branching_threads(self, opcode, conditions, is_likely):
        if opcode == "BRA.DIV":  # to a second copy of a shuffle, for a diverged warp
            return self._active & False
        taken, is_unknown = self._active.copy(), False
        for condition in conditions:
            try:
                taken &= self._get(condition) == 1
            except _UnknownValueError:
                is_unknown = True
        return taken & (not is_unknown or is_likely)

    def _get(self, operand, word=0):
        if operand[0] == "!":
            return 1 - self._get(operand[1:])
        if operand[0] == "~":
            return self._get(operand[1:]) ^ WORD_BYTES
        if operand[0] == "-" and "0x" not in operand[:3]:  # in 33 bits, so that a carry is right
            return (self._get(operand[1:]) ^ WORD_BYTES) + 1
        if operand.startswith("c[0x0]"):
            offset = sum(
                np.max(self._get(part) * self._active) for part in operand[7:-1].split("+")
            )
            return np.int64(int.from_bytes(self._constants[offset + 4 * word :][:4], "little"))
        if "0x" in operand[:3]:
            return np.int64(int(operand, 16) >> 32 * word & WORD_BYTES)
        if operand in ("RZ", "URZ", "SRZ", "PT", "UPT"):
            return np.int64(operand.endswith("T"))
        value = self._special.get(operand, self._registers.get(_offset_register(operand, word), -1))
        if ((value < 0) & self._active).any():
            raise _UnknownValueError
        return np.int64(value)

    def _set(self, register, value):
        if _REGISTER.fullmatch(register):
            self._registers[register] = np.where(
                self._active, value, self._registers.get(register, -1)
            )

    def _step(self, guard, opcode, operands):
        name, *options = opcode.split(".")
        try:
            self._active = self._active & (self._get(guard) == 1)
            is_known = True
        except _UnknownValueError:
            is_known = False
        self.executed[opcode] += int(self._active.sum())
        if name in ("LDG", "LDGSTS") and self._active.any():
            self._record_load(opcode, operands)
        if name in _WITHOUT_RESULT or not self._active.any():
            return
        # Predicates among the first three operands are results too.
        results = operands[:1]
        if name in ("LOP3", "ULOP3", "SHFL") and "P" in operands[0]:
            results, options = operands[:2], [*options, "PREDICATE"]
        elif name.endswith(("IADD3", "LEA", "IMAD")):
            results += [operand for operand in operands[1:3] if re.fullmatch(r"U?P\d", operand)]
        sources = operands[len(results) :]
        is_pair = name == "CS2R" or name in ("DADD", "DMUL", "DFMA") or "WIDE" in options
        words = 2 if is_pair or opcode.startswith("F2F.F64") else 1
        words = max(words, get_access_bytes(opcode) // 4) if "LD" in name else words
        results[:1] = [_offset_register(results[0], k) for k in range(words)]
        if name == "R2P":
            bits = [k for k in range(7) if int(sources[1], 16) >> k & 1]
            results, options = [f"P{k}" for k in bits], bits
        try:
            if not is_known:
                raise _UnknownValueError
            values = self._compute(name.removeprefix("U"), options, sources)
            values = [np.int64(value) & WORD_BYTES for value in values]
        except _UnknownValueError:
            values = [-1] * len(results)
        for register, value in zip(results, values, strict=False):
            self._set(register, value)

    def _record_load(self, opcode, operands):
        register, offset = _ADDRESS.search(" ".join(operands)).groups()
        with suppress(_UnknownValueError):  # a table lookup
            address = self._get(register) + (self._get(register, 1) << 32) + int(offset or "0", 16)
            addresses = np.broadcast_to(address, self._active.shape)[self._active]
            self.loads.append((addresses, get_access_bytes(opcode)))

    def _compute(self, name, options, sources):
        """Return the words and predicates that an integer instruction writes."""

        def get(k, word=0):
            return self._get(sources[k], word)

        def get_number(k):
            return get(k) & WORD_BYTES if "U32" in options else _to_signed(get(k) & WORD_BYTES)

        def add_carries(total):
            """Add the carry-in predicates, and return the sum with its carry-outs."""
            total = total + sum(self._get(operand) for operand in sources[3:] if "P" in operand)
            return total, total >> 32 > 0, total >> 32 > 1

        def funnel_shift(low, high, shift, is_left, is_signed=False):
            both = high << 32 | low
            if is_left:
                return both << shift
            return both >> shift if is_signed else (np.uint64(both) >> np.uint64(shift)).view(int)

        match name:
            case "MOV" | "S2R" | "S2UR" | "R2UR":
                return [get(0)]
            case "LDC" | "CS2R":
                return get(0), get(0, 1)
            case "HFMA2" if sources[:2] == ["-RZ", "RZ"]:  # an idiom that loads a constant
                return [np.int64(np.float16(sources[:1:-1]).view(np.uint32)[0])]
            case "SEL":
                return [np.where(get(2), get(0), get(1))]
            case "VIADD":
                return [get(0) + get(1)]
            case "IADD3":
                return add_carries(get(0) + get(1) + get(2))
            case "VIMNMX" | "VIADDMNMX":
                first = get_number(0) + (get_number(1) if name == "VIADDMNMX" else 0)
                first = first & WORD_BYTES if "U32" in options else _to_signed(first & WORD_BYTES)
                chosen = np.where((first < get_number(-2)) == get(-1), first, get_number(-2))
                return [np.maximum(chosen, 0) if "RELU" in options else chosen]
            case "IMAD" if "WIDE" in options:
                product = get_number(0) * get_number(1)
                low, carry, _ = add_carries((product & WORD_BYTES) + get(2))
                high = (product >> 32 & WORD_BYTES) + get(2, 1) + carry
                return low, high, high >> 32
            case "IMAD" if "HI" in options:
                product = get_number(0) * get_number(1)
                return add_carries(
                    (product >> 32 & WORD_BYTES)
                    + get(2, 1)
                    + ((product & WORD_BYTES) + get(2) >> 32)
                )
            case "IMAD":
                return add_carries((get(0) * get(1) & WORD_BYTES) + get(2))
            case "LEA" if "HI" in options:
                high = _to_signed(get(0)) >> 32 if "SX32" in options else get(2)
                shift = get(2 if "SX32" in options else 3)
                return add_carries(
                    (funnel_shift(get(0), high, shift, True) >> 32 & WORD_BYTES) + get(1)
                )
            case "LEA":
                return add_carries((get(0) << get(2) & WORD_BYTES) + get(1))
            case "SHF":
                shift = np.minimum(get(1), 63 if "64" in options[1] else 32)
                both = funnel_shift(get(0), get(2), shift, options[0] == "L", options[1][0] == "S")
                return [both >> 32 if "HI" in options else both]
            case "LOP3":
                value = _apply_truth_table(get(3), get(0), get(1), get(2)) & WORD_BYTES
                return (value != 0, value) if "PREDICATE" in options else [value]
            case "PLOP3":
                return [_apply_truth_table(get(4), get(1), get(2), get(3)) & 1]
            case "ISETP":
                is_true = _COMPARISONS[options[0]](get_number(1), get_number(2))
                if "EX" in options:  # the upper words decide, unless they are equal
                    is_true = np.where(get_number(1) == get_number(2), get(4) == 1, is_true)
                return [is_true | get(3) if "OR" in options else is_true & get(3)]
            case "R2P":
                byte = int(sources[0].partition(".B")[2] or 0)
                bits = self._get(sources[0].partition(".")[0]) >> 8 * byte
                return [bits >> k & 1 for k in options]
            case "P2R":
                bits = [k for k in range(7) if get(2) >> k & 1]
                return [get(1) & ~get(2) | sum(self._get(f"P{k}") << k for k in bits)]
            case "PRMT":
                both = get(2) << 32 | get(0)
                return [sum((both >> 8 * (get(1) >> 4 * k & 7) & 255) << 8 * k for k in range(4))]
        if name[0] in "FDH" or name in _UNKNOWN_RESULT:
            raise _UnknownValueError
        raise NotImplementedError(
            f"BlockTrace._compute does not implement {name}.{'.'.join(map(str, options))}"
        )
