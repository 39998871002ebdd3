"""Runs one warp through a kernel's machine code, as cuobjdump prints it for sm_90, and counts what it does.

It knows only the instructions that our kernels use. NVIDIA does not document their exact meaning, so the caller
should check the kernel's result. Each register is 32 whole numbers under 2³², one for each thread.
"""

import collections
import functools
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

LANES = np.arange(32)
WORD = 2**32 - 1
PARAMETERS = 0x210
"""Where a kernel's parameters start in its constant memory."""
COMPARISONS = {name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
WITHOUT_EFFECT = {"NOP", "DEPBAR", "LDGDEPBAR", "WARPSYNC"}


class Instruction(NamedTuple):
    """`@!P0 ISETP.GE.AND P1, PT, R2, 0x4, PT` has the guard "!P0", the name "ISETP", two modes and five operands."""

    guard: str
    name: str
    modes: list[str]
    operands: list[str]


def parsed(listing: str) -> list[Instruction]:
    """One kernel's instructions. One that the whole warp does once, such as UMOV, is read as the threads' own MOV."""
    found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@(\S+) )?U?(\w+)(\S*) *(.*?) *;", listing.replace(".reuse", ""))
    return [
        Instruction(guard or "PT", name, modes.split(".")[1:], re.split(r" *, ", rest))
        for guard, name, modes, rest in found
    ]


def _signed(value: np.ndarray, bits: int = 32) -> np.ndarray:
    return ((value & 2**bits - 1) ^ 2 ** (bits - 1)) - 2 ** (bits - 1)


@functools.cache
def _is_predicate(operand: str) -> bool:
    return bool(re.fullmatch(r"!?U?P[T\d]", operand))


@functools.cache
def _after(register: str, count: int) -> str:
    """The register so many places on, which holds a later word of a wide value."""
    return re.sub(r"(?<=R)\d+", lambda number: str(int(number[0]) + count), register)


def _looked_up(table: int, *inputs: np.ndarray) -> np.ndarray:
    """The bitwise function of three inputs that has this truth table."""
    a, b, c = inputs
    rows = (
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8) if table >> row & 1
    )
    return functools.reduce(operator.or_, rows, 0 * LANES)


class Warp:
    """The first warp of a grid.

    Attributes:
        memory: Global memory, as bytes. A pointer is an index into it.
        issued: The instructions that it has issued. One counts whether all of its threads take part or none.
        touched: Which bytes of global memory it has read, and which it has written.
    """

    def __init__(self, parameters: bytes, memory: np.ndarray) -> None:
        self.memory, self.issued, self.touched = memory, 0, np.zeros((2, len(memory)), bool)
        self._constants = np.frombuffer(bytes(PARAMETERS) + parameters, np.uint8)
        self._shared = np.full(2**16, 0xFF, np.uint8)
        self._registers = collections.defaultdict(
            lambda: 0 * LANES, {"PT": LANES**0, "UPT": LANES**0, "SR_TID.X": LANES}
        )
        self._active = LANES >= 0

    @np.errstate(all="ignore")
    def run(self, code: list[Instruction]) -> None:
        """Threads that have branched apart go on in turn, the hindmost first, and wait for each other at BSYNC."""
        ended, place, parties = len(code), 0 * LANES, {}
        while place.min() < ended:
            for at in sorted(set(place.tolist()) - {ended}):
                guard, name, modes, operands = code[at]
                if name != "BSYNC" or (place[parties[operands[0]] & (place < ended)] == at).all():
                    break
            else:
                raise RuntimeError("The warp's threads wait for each other at different places.")
            self.issued += 1
            is_here = place == at
            self._active = is_here & (self._integer(guard) != 0)
            place += is_here
            if name in ("BRA", "BREAK") and _is_predicate(operands[0]):
                self._active &= self._integer(operands[0]) != 0
            if name in ("BRA", "EXIT") and "DIV" not in modes:
                place[self._active] = ended if name == "EXIT" else int(operands[-1], 16) // 16
            elif name == "BSSY":
                parties[operands[0]] = self._active
            elif name == "BREAK":
                parties[operands[-1]] = parties[operands[-1]] & ~self._active
            elif name not in {"BRA", "BSYNC", *WITHOUT_EFFECT} and self._active.any():
                self._execute(name, modes, operands)

    def _integer(self, operand: str) -> np.ndarray:
        """A negated 0 is 2³², so that a sum carries as the hardware's does."""
        if operand[0] in "-~!":
            value = self._integer(operand[1:])
            return {"-": 2**32, "~": WORD, "!": 1}[operand[0]] - value
        return 0 * LANES + int(operand, 16) if operand.startswith("0x") else self._registers[operand]

    def _wide(self, register: str) -> np.ndarray:
        return self._integer(register).astype(object) + (self._integer(_after(register, 1)).astype(object) << 32)

    def _real(self, operand: str) -> np.ndarray:
        if "R" not in operand:
            return np.full(32, float(operand.replace("QNAN", "NAN")))
        value = self._registers[operand.strip("-|")].astype(np.uint32).view(np.float32).astype(float)
        value = np.abs(value) if "|" in operand else value
        return -value if operand[0] == "-" else value

    def _set(self, register: str, value: np.ndarray) -> None:
        if register[-1] not in "ZT":
            bits = value.astype(np.float32).view(np.uint32) if value.dtype == float else value
            self._registers[register] = np.where(self._active, bits.astype(np.int64) & WORD, self._registers[register])

    def _bytes(self, address: str, width: int, is_written: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The memory that an address is in, and the indices of each active thread's bytes."""
        terms = address[address.rindex("[") + 1 : -1].replace(".64", "").split("+")
        start = sum(map(self._integer, terms)) & WORD
        indices = np.asarray(start)[self._active, None] + np.arange(width)
        if address.startswith("desc"):
            self.touched[int(is_written), indices] = True
            return self.memory, indices
        return self._constants if address.startswith("c[") else self._shared, indices

    def _move(self, name: str, modes: list[str], to: str, source: str) -> None:
        """A load or a store. A copy to shared memory is done at once."""
        width = next((WIDTHS[mode] for mode in modes if mode in WIDTHS), 4)
        words = np.zeros((32, max(1, width // 4)), np.uint32)
        if name.startswith("LD") and to != "RZ":
            memory, indices = self._bytes(source, width)
            words.view(np.uint8)[self._active, :width] = memory[indices]
        for index, word in enumerate(words.T):
            if name.startswith("ST"):
                word[:] = self._integer(_after(source, index))
            elif "[" not in to:
                value = word.astype(np.int64)
                self._set(_after(to, index), _signed(value, 8 * width) if {"S8", "S16"} & {*modes} else value)
        if "[" in to:
            memory, indices = self._bytes(to, width, is_written=True)
            memory[indices] = words.view(np.uint8)[self._active, :width]

    def _execute(self, name: str, modes: list[str], operands: list[str]) -> None:
        if name in ("LDC", "LDG", "LDGSTS", "LDS", "STG", "STS"):
            return self._move(name, modes, *operands)
        if name in ("IADD3", "VIADD", "IMAD", "LEA"):
            return self._sum(name, modes, operands)
        if name in ("ISETP", "FSETP"):
            return self._set(operands[0], self._comparison(name, modes, operands[2:]))
        if name == "LOP3":
            *targets, a, b, c, table, _ = operands
            value = _looked_up(int(table, 16), *map(self._integer, (a, b, c))) & WORD
            for target in targets:
                self._set(target, value != 0 if _is_predicate(target) else value)
        elif name == "CS2R":
            for index in range(2):
                self._set(_after(operands[0], index), 0 * LANES)
        elif name == "SHFL":
            self._set(operands[1], self._integer(operands[2])[LANES ^ self._integer(operands[3])])
        elif name == "R2P":
            for bit in (bit for bit in range(7) if int(operands[2], 16) >> bit & 1):
                self._set(f"P{bit}", self._part(operands[1]) >> bit & 1)
        else:
            self._set(operands[0], self._value(name, modes, operands[1:]))

    def _sum(self, name: str, modes: list[str], operands: list[str]) -> None:
        """Predicates just after the target take the carries, and those at the end bring carries in."""
        target, *rest = operands
        sources = [x for x in rest if not _is_predicate(x)]
        carries_out, carries_in = rest[: rest.index(sources[0])], rest[rest.index(sources[0]) + len(sources) :]
        terms, bits = list(map(self._integer, sources)), 32
        if name == "IMAD":
            a, b = (x & WORD if "U32" in modes else _signed(x) for x in terms[:2])
            terms = [a * b & WORD, terms[2]]
            if "WIDE" in modes:
                terms, bits = [a.astype(object) * b.astype(object) % 2**64, self._wide(sources[2])], 64
        elif name == "LEA":
            low, shift = terms[0] & WORD, terms[-1]
            high = _signed(low) >> 31 if "SX32" in modes else terms[2]
            terms = [(high << shift | low >> 32 - shift if "HI" in modes else low << shift) & WORD, terms[1]]
        total = sum([*terms, *map(self._integer, carries_in)])
        for index in range(bits // 32):
            self._set(_after(target, index), total >> 32 * index & WORD)
        for index, carry in enumerate(carries_out):
            self._set(carry, total >> bits > index)

    def _comparison(self, name: str, modes: list[str], operands: list[str]) -> np.ndarray:
        if name == "FSETP":
            a, b = map(self._real, operands[:2])
            unordered = np.isnan(a) | np.isnan(b)
            test = np.where(unordered, modes[0][2:] == "U", COMPARISONS[modes[0][:2]](a, b))
        else:
            a, b = (self._integer(x) & WORD if "U32" in modes else _signed(self._integer(x)) for x in operands[:2])
            test = COMPARISONS[modes[0]](a, b)
            if "EX" in modes:  # These are the high words, and the last operand has the low words' comparison.
                test = np.where(a == b, self._integer(operands[3]), test)
        combine = operator.and_ if "AND" in modes else operator.or_ if "OR" in modes else operator.xor
        return combine(test, self._integer(operands[2]))

    def _part(self, operand: str) -> np.ndarray:
        """R1.B2 is R1 from its byte 2 on, and R1.H1 its upper half."""
        register, _, part = operand.partition(".")
        return self._integer(register) >> (int(part[1]) * {"B": 8, "H": 16}[part[0]] if part else 0)

    def _value(self, name: str, modes: list[str], sources: list[str]) -> np.ndarray:
        """The result of an instruction that has only one."""

        def read(reader: Callable[[str], np.ndarray]) -> list[np.ndarray]:
            return [self._integer(x) != 0 if _is_predicate(x) else reader(x) for x in sources]

        match name:
            case "MOV" | "S2R" | "S2UR" | "R2UR":
                return self._integer(sources[0])
            case "HFMA2":  # With factors of 0, as here, this loads two constant halves.
                high, low = np.array(sources[2:], np.float16).view(np.uint16).tolist()
                return 0 * LANES + (high << 16 | low)
            case "FADD":
                return np.add(*read(self._real))
            case "FMUL":
                factor = {"M2": 2, "M4": 4, "M8": 8, "D2": 1 / 2, "D4": 1 / 4, "D8": 1 / 8}.get(modes[-1], 1)
                return factor * np.multiply(*read(self._real))
            case "FFMA":
                a, b, c = read(self._real)
                return a * b + c
            case "MUFU":
                return self._real(sources[0]) ** {"RCP": -1, "RSQ": -0.5, "SQRT": 0.5}[modes[0]]
            case "SEL" | "FSEL":
                if name == "FSEL" and not all(re.fullmatch(r"R\w+", x) for x in sources[:2]):
                    a, b, test = read(self._real)
                else:
                    a, b, test = read(self._integer)
                return np.where(test, a, b)
            case "FMNMX":
                a, b, is_least = read(self._real)
                least, most = (np.minimum, np.maximum) if "NAN" in modes else (np.fmin, np.fmax)
                return np.where(is_least, least(a, b), most(a, b))
            case "VIMNMX" | "VIADDMNMX":
                *terms, b, is_least = read(self._integer)
                a, b = (x & WORD if "U32" in modes else _signed(x) for x in (sum(terms), b))
                return np.where(is_least, np.minimum(a, b), np.maximum(a, b))
            case "I2F" | "I2FP" if modes[-1][0] == "S":
                return _signed(self._part(sources[0]), int(modes[-1][1:])).astype(float)
            case "F2I":
                return np.nan_to_num((np.trunc if "TRUNC" in modes else np.rint)(self._real(sources[0]))).astype(
                    np.int64
                )
            case "SHF":
                low, shift, high = read(self._integer)
                pair = (_signed(high) if modes[1][0] == "S" else high).astype(object) << 32 | low
                return (pair << shift if modes[0] == "L" else pair >> shift) >> 32 * ("HI" in modes) & WORD
            case "PRMT":
                low, choices, high = read(self._integer)
                picks = [choices >> 4 * index & 15 for index in range(4)]
                chosen = [(high << 32 | low) >> 8 * (pick & 7) & 255 for pick in picks]
                return sum(np.where(picks[i] & 8, 255 * (x >> 7), x) << 8 * i for i, x in enumerate(chosen))
            case "PLOP3":
                return _looked_up(int(sources[4], 16), *map(self._integer, sources[1:4])) & 1
            case "P2R":
                mask, bits = int(sources[2], 16), sum(self._integer(f"P{bit}") << bit for bit in range(7))
                return self._integer(sources[1]) & ~mask | bits & mask
            case "VOTE" if modes == ["ANY"]:
                return 0 * LANES + self._integer(sources[-1])[self._active].any()
        raise NotImplementedError(
            f"This compiler uses {'.'.join([name, *modes])}, which benchmarks/kernels/warp.py lacks."
        )
