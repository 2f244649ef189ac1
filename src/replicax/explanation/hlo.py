"""Reads the text of a compiled XLA program: its instructions, and how often each runs."""

import collections
import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from replicax.core import arrays

_INSTRUCTION = re.compile(r"\s+(ROOT )?%([^ ]+) = (.*?) ([a-z][\w-]*)\((.*)")
_COMPUTATION = re.compile(r"(ENTRY )?%([^ ]+) \(.*\{$")
_ARRAY_TYPE = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
_CALLED = re.compile(
    r"\b(?:calls|body|condition|(?:true|false)_computation)=%([^ ,]+)"
    r"|\b(?:branch|called)_computations=\{([^}]*)\}"
)
_DTYPE_FAMILIES = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}
_PASSES_ON = ("copy", "bitcast", "convert", "copy-start", "copy-done")

# The integer at each place of a computation's tuple parameter, where it is known.
_Known: TypeAlias = Callable[[int], int | None]


class HloType(NamedTuple):
    dtype: str  # In XLA's spelling, such as "f32".
    shape: arrays.Shape

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return -(-math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8)

    def __str__(self) -> str:
        family, bits, variant = re.split(r"(\d+|$)", self.dtype, maxsplit=1)
        name = "bool" if family == "pred" else _DTYPE_FAMILIES.get(family, family) + bits
        return arrays.describe(self.shape, f"{name}_{variant}" if variant else name)


@dataclasses.dataclass(eq=False)
class Instruction:
    opcode: str
    types: list[HloType]  # Of the arrays in its result.
    operands: list["Instruction"]
    text: str  # All that follows the opcode.

    def find(self, pattern: str) -> str | None:
        """The first group of `pattern` among the attributes."""
        found = re.search(pattern, self.text)
        return found[1] if found else None

    def numbers(self, pattern: str) -> list[int]:
        return [int(n) for n in re.findall(r"-?\d+", self.find(pattern) or "")]


@dataclasses.dataclass(eq=False)
class Computation:
    instructions: dict[str, Instruction] = dataclasses.field(default_factory=dict)
    root: Instruction | None = None


class Execution(NamedTuple):
    instruction: Instruction
    times: int  # In one run of the program.
    caller: Computation  # The nearest one round it that is no fusion.


class HloModule:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, Computation] = {}
        self._tables: dict[str, dict[int, str]] = {}
        self._entry = computation = Computation()
        table: dict[int, str] = {}
        for line in text.splitlines():
            if match := _INSTRUCTION.match(line):
                _add(computation, *match.groups())
            elif match := _COMPUTATION.match(line):
                computation = self._computations[match[2]] = Computation()
                self._entry = computation if match[1] else self._entry
            elif line.isalpha():
                table = self._tables[line] = {}
            elif match := re.match(r"(\d+) (.*)", line):
                table[int(match[1])] = match[2]

    def executions(self) -> Iterator[Execution]:
        """A loop of unknown length counts as one pass, and so does each branch of a `cond`."""
        return self._walk(self._entry, 1, self._entry, _nothing_known)

    def _walk(
        self, computation: Computation, count: int, caller: Computation, known: _Known
    ) -> Iterator[Execution]:
        for each in computation.instructions.values():
            yield Execution(each, count, caller)
            if each.opcode == "while":
                body, start = self._called(each, "body"), _elements(each.operands[0], known)
                passes = self._passes(each, body, start)
                yield from self._walk(body, count * passes, body, _invariants(body, start))
            elif each.opcode not in ("async-update", "async-done"):
                names = ",".join(map("".join, _CALLED.findall(each.text)))
                names = (each.find(r"to_apply=%([^ ,]+)") or "") if each.opcode == "call" else names
                for name in re.findall(r"[^ ,%]+", names):
                    inner = self._computations[name]
                    outer = caller if each.opcode == "fusion" else inner
                    yield from self._walk(inner, count, outer, _nothing_known)

    def _called(self, loop: Instruction, role: str) -> Computation:
        return self._computations[loop.find(rf"\b{role}=%([^ ,]+)") or ""]

    def _passes(self, loop: Instruction, body: Computation, start: _Known) -> int:
        if stated := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(stated)
        # The TPU compiler states none, but its loops count up to a limit in even steps.
        test = self._called(loop, "condition").root
        if test is None or body.root is None or not test.find(r"(direction=LT)"):
            return 1
        after_one = _elements(body.root, start)
        first, second = (_value(test.operands[0], known) for known in (start, after_one))
        limit = _value(test.operands[1], _invariants(body, start))
        if first is None or second is None or limit is None or second <= first:
            return 1
        return max(0, -((first - limit) // (second - first)))

    def source_of(self, instruction: Instruction) -> str:
        """The user's line that led to it, or else a library's."""
        frames, lines = self._tables.get("StackFrames", {}), list[str]()
        number = int(instruction.find(r"stack_frame_id=(\d+)") or 0)
        # Some versions of XLA print each parent's number one too high. The first frame has none.
        excess = _fields(frames[1])["parent_frame_id"] if frames else 0
        while number in frames and len(lines) < len(frames):
            frame = _fields(frames[number])
            place = _fields(self._tables["FileLocations"][frame["file_location_id"]])
            file = self._tables["FileNames"][place["file_name_id"]].strip('"')
            function = self._tables["FunctionNames"][place["function_name_id"]].strip('"')
            lines.append(f"{os.path.basename(file)}:{place['line']} ({function.split('.')[-1]})")
            if not re.search(r"(site|dist)-packages", file):
                return lines[-1]
            number = frame["parent_frame_id"] - excess
        return lines[0] if lines else ""


def _add(
    computation: Computation, root: str, name: str, result: str, opcode: str, rest: str
) -> None:
    types = [
        HloType(dtype, tuple(int(n) for n in lengths.split(",") if n))
        for dtype, lengths in _ARRAY_TYPE.findall(result)
    ]
    known = computation.instructions
    operands = [known[x] for x in re.findall(r"%([^ ,)]+)", rest.partition(")")[0]) if x in known]
    known[name] = Instruction(opcode, types, operands, rest)
    if root:
        computation.root = known[name]


def _fields(entry: str) -> dict[str, int]:
    return collections.defaultdict(int, {k: int(n) for k, n in re.findall(r"(\w+)=(\d+)", entry)})


def _nothing_known(index: int) -> None:
    return None


def _origin(instruction: Instruction) -> Instruction:
    while instruction.opcode in _PASSES_ON:
        instruction = instruction.operands[0]
    return instruction


def _place_in_parameter(instruction: Instruction) -> int | None:
    origin = _origin(instruction)
    if origin.opcode == "get-tuple-element" and origin.operands[0].opcode == "parameter":
        return origin.numbers(r"\bindex=(\d+)")[0]
    return None


def _value(instruction: Instruction, known: _Known) -> int | None:
    """The integer that a loop's counter or limit holds, if that takes only additions to find."""
    origin = _origin(instruction)
    if (place := _place_in_parameter(origin)) is not None:
        return known(place)
    if origin.opcode == "constant":
        return next(iter(origin.numbers(r"^(-?\d+)\)")), None)
    if origin.opcode == "add":
        left, right = (_value(operand, known) for operand in origin.operands)
        return None if left is None or right is None else left + right
    return None


def _elements(values: Instruction, known: _Known) -> _Known:
    if values.opcode != "tuple":
        return _nothing_known
    return lambda place: _value(values.operands[place], known)


def _invariants(body: Computation, start: _Known) -> _Known:
    """What is known in every pass of a loop: the values that it hands on unchanged."""
    if body.root is None or body.root.opcode != "tuple":
        return _nothing_known
    results = body.root.operands
    return lambda place: start(place) if _place_in_parameter(results[place]) == place else None
