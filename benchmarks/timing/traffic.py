"""The bytes that devices exchange in a compiled program, read from its text."""

import math
import re

COLLECTIVE = re.compile(r"= (.+?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-done)?\(")
ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")
COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)


def _result_bytes(shapes: str) -> int:
    """From "(f32[8,4]{1,0}, s8[3]{0})" to 131."""
    arrays = ARRAY.findall(shapes)
    return sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(",")))) for bits, sizes in arrays)


def bytes_received(program: str) -> int:
    """The size of every collective's result on one device, in one run of `jit(f).lower(...).compile().as_text()`.

    A loop counts as often as it runs, and a conditional counts as its dearest branch.
    """
    found = COMPUTATION.findall(program)
    bodies = {name: body for _, name, body in found}

    def of_computation(name: str) -> int:
        return sum(map(of_instruction, bodies[name].splitlines()))

    def of_instruction(line: str) -> int:
        if collective := COLLECTIVE.search(line):
            return _result_bytes(collective[1])
        inner = max((of_computation(name) for name in re.findall(r"%[\w.-]+", line) if name in bodies), default=0)
        if inner and " while(" in line:
            trips = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
            if not trips:
                raise ValueError(f"Devices exchange data in a loop of unknown length: {line.strip()[:80]}")
            return inner * int(trips[1])
        return inner

    (entry,) = (name for is_entry, name, _ in found if is_entry)
    return of_computation(entry)
