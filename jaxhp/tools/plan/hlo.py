"""Reads a compiled GPU step, as XLA's optimised HLO text: its kernels, and what runs beside each collective."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from jaxhp.core.spmd.rounds import OVERFLOW

Kind = Literal["products", "attention", "other"]
KINDS: tuple[Kind, ...] = ("products", "attention", "other")
COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)", re.MULTILINE)
_INSTRUCTION = re.compile(r"  (?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:, (.*))?")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_WORKSPACE = re.compile(r", [su]8\[\d*\](?:\{0\})?\)$")  # a library call's last result, which it may never touch


@dataclass(frozen=True)
class Instruction:
    name: str
    shape: str
    operation: str
    operands: tuple[str, ...]
    attributes: str

    @property
    def bytes(self) -> int:
        """The size of its results."""
        arrays = _ARRAY.findall(_WORKSPACE.sub("", self.shape))
        total = 0
        for bits, dims in arrays:
            item_bytes = int(bits) // 8 if bits else 1  # `pred` names no width
            total += item_bytes * math.prod(map(int, re.findall(r"\d+", dims)))
        return total

    def called(self, attribute: str) -> list[str]:
        """The computations that an attribute names, such as a loop's `body`."""
        found = re.search(rf"\b{attribute}=(%[\w.-]+|\{{.*?\}})", self.attributes)
        return re.findall(r"%([\w.-]+)", found[1]) if found else []


Computation = dict[str, Instruction]  # by name, in the order in which they run


@dataclass(frozen=True)
class Kernel:
    instruction: Instruction
    kind: Kind
    bytes: int  # read and written by one launch
    launches: int  # in a step
    is_backward: bool = False  # of attention


@dataclass(frozen=True)
class Collective:
    instruction: Instruction
    kind: str
    bytes: int  # of the whole array that one call works on
    calls: int  # in a step
    beside: tuple[Kernel, ...]  # launched between its start and its end

    @property
    def overlapped(self) -> bool:
        """Whether real work runs beside it, and not only some tiny kernel."""
        return sum(kernel.bytes for kernel in self.beside) >= self.bytes


class Module:
    """A scheduled HLO module. Every branch of a conditional counts as taken each time.

    A kernel is taken to read each operand and write each result once, unless it only slices an operand or updates one
    in place. Caches are ignored. The loops of `in_rounds` run `overflow_rounds` times: none under even routing.
    """

    overflow_rounds = 0

    def __init__(self, text: str) -> None:
        self._computations: dict[str, Computation] = {}
        for is_entry, name, lines in _COMPUTATION.findall(text):
            self._computations[name] = {found.name: found for found in map(_parse, lines.splitlines())}
            if is_entry:
                self._entry = name

    def kernels(self) -> Iterator[Kernel]:
        for computation, runs in self._scheduled(self._entry, 1):
            for instruction in computation.values():
                if kernel := self._kernel(instruction, computation, runs):
                    yield kernel

    def bytes_moved(self) -> dict[Kind, int]:
        moved = Counter(dict.fromkeys(KINDS, 0))
        for kernel in self.kernels():
            moved[kernel.kind] += kernel.bytes * kernel.launches
        return dict(moved)

    def collectives(self) -> Iterator[Collective]:
        for computation, runs in self._scheduled(self._entry, 1):
            in_flight: dict[str, list[Kernel]] = {}
            for instruction in computation.values():
                if instruction.operation.endswith("-start"):
                    in_flight[instruction.name] = []
                elif instruction.operation.endswith("-done") and instruction.operands[0] in in_flight:
                    start = computation[instruction.operands[0]]
                    beside = tuple(in_flight.pop(start.name))
                    if kind := self._collective_kind(start):
                        size = max(instruction.bytes, _operand_bytes(start, computation))
                        yield Collective(start, kind, size, runs, beside)
                elif instruction.operation in COLLECTIVES:  # it blocks
                    size = max(instruction.bytes, _operand_bytes(instruction, computation))
                    yield Collective(instruction, instruction.operation, size, runs, ())
                elif kernel := self._kernel(instruction, computation, runs):
                    for kernels in in_flight.values():
                        kernels.append(kernel)

    def _scheduled(self, name: str, runs: int) -> Iterator[tuple[Computation, int]]:
        """Each computation whose instructions are launched one by one, and how often a step runs it."""
        yield self._computations[name], runs
        for instruction in self._computations[name].values():
            if instruction.operation == "while":
                yield from self._scheduled(instruction.called("body")[0], runs * self._turns(instruction))
            elif instruction.operation in ("call", "conditional"):
                for inner in instruction.called("(?:to_apply|branch_computations|true_computation|false_computation)"):
                    yield from self._scheduled(inner, runs)

    def _turns(self, loop: Instruction) -> int:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(known[1])
        return self.overflow_rounds if OVERFLOW in loop.attributes else 1

    def _kernel(self, instruction: Instruction, computation: Computation, runs: int) -> Kernel | None:
        if instruction.operation not in ("fusion", "custom-call", "copy", "sort"):
            return None
        moved = instruction.bytes + _operand_bytes(instruction, computation)
        attributes = instruction.attributes
        for fused in map(self._computations.__getitem__, instruction.called("calls")):
            moved -= _untouched_bytes(fused)
            attributes += "".join(inner.attributes for inner in fused.values())  # it may wrap a library call
        kind: Kind = "other"
        if re.search(r'custom_call_target="\w*cudnn\$fmha', attributes):
            kind = "attention"
        elif re.search(r'custom_call_target="(__cublas|__cudnn\$conv)|"kind":"__triton\w*gemm', attributes):
            kind = "products"
        return Kernel(instruction, kind, max(moved, 0), runs, bool(re.search(r"cudnn\$fmha\w*Backward", attributes)))

    def _collective_kind(self, start: Instruction) -> str | None:
        """Names the collective that `start` begins, if any. It has its own `-start`, or is in an `async-start`."""
        wrapped = [inner for name in start.called("calls") for inner in self._computations[name].values()]
        operations = [instruction.operation.removesuffix("-start") for instruction in (start, *wrapped)]
        return next((operation for operation in operations if operation in COLLECTIVES), None)


def _parse(line: str) -> Instruction:
    found = _INSTRUCTION.fullmatch(line)
    if not found:
        raise ValueError(f"not an HLO instruction: {line[:200]}")
    name, shape, operation, operands, attributes = found.groups("")
    return Instruction(name, shape, operation, tuple(re.findall(r"%([\w.-]+)", operands)), attributes)


def _operand_bytes(instruction: Instruction, computation: Computation) -> int:
    return sum(computation[name].bytes for name in instruction.operands)


def _untouched_bytes(fused: Computation) -> int:
    """The parts of a fusion's operands and results that it neither reads nor writes."""
    untouched = 0
    for instruction in fused.values():
        operands = [fused[name].bytes for name in instruction.operands]
        if instruction.operation in ("dynamic-slice", "gather"):
            untouched += max(operands[0] - instruction.bytes, 0)
        elif instruction.operation == "dynamic-update-slice":  # it writes the slice
            untouched += 2 * instruction.bytes - operands[1]
        elif instruction.operation == "scatter":  # it reads and writes the rows
            untouched += 2 * instruction.bytes - 2 * operands[2]
    return untouched
