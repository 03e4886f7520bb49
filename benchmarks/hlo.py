"""What a compiled GPU program does on its usual path, read from the compiler's final output."""

import math
import re
from collections import Counter
from typing import NamedTuple

# These only name or view memory that is there already.
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "opt-barrier",
}
_FREE |= {"copy-done", "async-done"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
# For a write in place, the operand that holds what is written.
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}

_HEADER = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_LINE = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9\-]*)\((.*?)\)(,.*|)$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")


class Instruction(NamedTuple):
    opcode: str
    size: int
    operands: list[str]
    attributes: str

    def called(self, *keys: str) -> list[str]:
        """The computations that the attributes name under any of `keys`."""
        found = re.findall(rf"(?:{'|'.join(keys)})=(\{{.*?\}}|%[^\s,]+)", self.attributes)
        return re.findall(r"%([^\s,}]+)", " ".join(found))


Computation = dict[str, Instruction]


def count(text: str) -> Counter[str]:
    """`launches`, `branches`, `loops` whose length the data decides, and `bytes` moved.

    A branch takes its side with fewer launches. A loop of fixed length counts each step, and any
    other one step.
    """
    computations, entry = _parse(text)
    return _walk(entry, computations)


def _parse(text: str) -> tuple[dict[str, Computation], str]:
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif match := _LINE.match(line):
            name, shape, opcode, operands, attributes = match.groups()
            names = [operands] if opcode == "parameter" else re.findall(r"%([^\s,]+)", operands)
            current[name] = Instruction(opcode, _bytes(shape, attributes), names, attributes)
    return computations, entry


def _bytes(shape: str, attributes: str) -> int:
    arrays = _ARRAY.findall(shape)
    if "cublas" in attributes:  # the rest is a workspace
        arrays = arrays[:1]
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * int(re.sub(r"\D", "", dtype) or 8) // 8
        for dtype, sizes in arrays
    )


def _walk(name: str, computations: dict[str, Computation]) -> Counter[str]:
    total: Counter[str] = Counter()

    def inside(instruction: Instruction, *keys: str) -> list[Counter[str]]:
        return [_walk(each, computations) for each in instruction.called(*keys)]

    for each in computations[name].values():
        if each.opcode == "conditional":
            sides = inside(each, "branch_computations", "true_computation", "false_computation")
            total += min(sides, key=lambda side: side["launches"]) + Counter(branches=1)
        elif each.opcode == "while":
            known = re.search(r'known_trip_count":\{"n":"(\d+)"', each.attributes)
            step = sum(
                inside(each, "body") + ([] if known else inside(each, "condition")), Counter()
            )
            total += Counter({key: n * (int(known[1]) if known else 1) for key, n in step.items()})
            total += Counter(loops=not known)
        elif each.opcode in ("call", "async-start"):
            total += inside(each, "to_apply", "calls")[0]
        elif each.opcode not in _FREE:
            total += Counter(launches=1, bytes=_traffic(each, computations[name], computations))
    return total


def _traffic(kernel: Instruction, around: Computation, computations: dict[str, Computation]) -> int:
    if kernel.opcode != "fusion":
        return kernel.size + sum(around[each].size for each in set(kernel.operands))
    body = computations[kernel.called("calls")[0]]
    written = kernel.size
    for each in body.values():
        if each.opcode in _UPDATES and each.size <= written:
            written += body[each.operands[_UPDATES[each.opcode]]].size - each.size
    return written + sum(
        _read(name, body) for name, each in body.items() if each.opcode == "parameter"
    )


def _read(name: str, body: Computation) -> int:
    """How much of a fusion's operand its users touch."""
    total = 0
    for user, each in body.items():
        if each.opcode == "parameter" or name not in each.operands:
            continue
        if each.opcode == "bitcast":
            total += _read(user, body)
        elif each.operands[0] != name or each.opcode not in {*_PARTIAL_READS, *_UPDATES}:
            total += body[name].size
        elif each.opcode in _PARTIAL_READS:
            total += each.size
    return min(total, body[name].size)
