"""What each instruction of a compiled program does. Field numbers are those of hlo.proto."""

import math
import re
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path

from pytest_dlbench.frameworks.xla.protobuf import Message
from pytest_dlbench.profiling import Operand, OperatorRole, OperatorRun

# By XLA's number for a dtype, its name and its bytes.
_DTYPES = {
    1: ("bool", 1),
    2: ("int8", 1),
    3: ("int16", 2),
    4: ("int32", 4),
    5: ("int64", 8),
    6: ("uint8", 1),
    7: ("uint16", 2),
    8: ("uint32", 4),
    9: ("uint64", 8),
    10: ("fp16", 2),
    11: ("fp32", 4),
    12: ("fp64", 8),
    15: ("complex64", 8),
    16: ("bf16", 2),
    18: ("complex128", 16),
    19: ("fp8_e5m2", 1),
    20: ("fp8_e4m3", 1),
}
# Inside a fusion these cost nothing, and they would only make its name longer.
_FREE = {"parameter", "constant", "bitcast", "broadcast", "reshape", "tuple", "get-tuple-element"}
_COPIES = {
    "copy",
    "transpose",
    "convert",
    "concatenate",
    "slice",
    "dynamic-slice",
    "pad",
    "reverse",
}
CONTROL_FLOW = ("while", "conditional", "call")

# Given the path of scopes that an instruction was traced in, its layer.
LayerOf = Callable[[str], str | None]


def operands_of_copy(given: Sequence[Operand], results: Sequence[Operand]) -> tuple[Operand, ...]:
    """Its data without its indices, and its result if it converts. Only then do dtypes differ."""
    if not given:
        return ()
    dtype = next((one for one in given if one.shape), given[0]).dtype
    data = [one for one in given if one.dtype == dtype]
    return (*data, *(one for one in results if one.dtype != dtype))


def plain_name(function: str) -> str:
    """A function's name, as far as that of its program keeps it."""
    return re.sub(r"\W", "_", function).strip("_")


def function_of(program: str) -> str:
    return plain_name(program.removeprefix("jit_"))


class Program:
    """One compiled program, from its `HloProto`."""

    def __init__(self, proto: Message) -> None:
        self._proto = proto
        self._module = proto.message(1)
        self._computations = {one.number(5): one.messages(2) for one in self._module.messages(3)}
        self._by_name: dict[str, tuple[Message, dict[int, Message]]] = {}
        for instructions in self._computations.values():
            siblings = {one.number(35): one for one in instructions}
            self._by_name |= {one.text(1): (one, siblings) for one in instructions}

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    @cached_property
    def allocated(self) -> int | None:
        """The bytes of its results and its scratch space, which each of its runs allocates."""
        if not self._proto.has(3):
            return None
        # The flags of a buffer on the stack, an argument and a constant.
        buffers = self._proto.message(3).messages(3)
        return sum(one.number(2) for one in buffers if not any(map(one.number, (3, 5, 12))))

    def operator(self, name: str, layer_of: LayerOf) -> OperatorRun:
        """An instruction with no time yet. A fusion is named for what is in it."""
        instruction, siblings = self._by_name[name]
        opcodes = self._opcodes(instruction)
        given = [siblings[key].message(3) for key in instruction.numbers(36) if key in siblings]
        operands = tuple(_operand(array) for shape in given for array in _arrays(shape))
        role: OperatorRole = "compiled" if len(opcodes) > 1 else "compute"
        copied = 0
        if _COPIES.issuperset(opcodes):
            results = list(_arrays(instruction.message(3)))
            role = "copy"
            copied = sum(map(_bytes, results))
            operands = operands_of_copy(operands, [_operand(result) for result in results])
        metadata = self._metadata(instruction)
        return OperatorRun(
            name=f"fusion({', '.join(opcodes)})" if len(opcodes) > 1 else opcodes[0],
            seconds=0.0,
            role=role,
            operands=operands,
            inner=opcodes if len(opcodes) > 1 else (),
            copied=copied,
            layer=layer_of(metadata.text(2)),
            source=self._source(metadata.number(15)),
        )

    def _source(self, frame_id: int) -> str | None:
        """The user's line inside the compiled function. Those around it were its first caller's."""
        files, functions, places, frames = self._stack_tables
        compiled = function_of(self._module.text(1))
        line = None
        while frame_id:  # These ids count from 1, and lead from the innermost call outwards.
            frame = frames[frame_id - 1]
            place = places[frame.number(1) - 1]
            file, function = files[place.number(1) - 1], functions[place.number(2) - 1]
            if line is None and not _is_installed(file):
                line = f"{file}:{place.number(3)}"
            if plain_name(function.rpartition(".")[2]) == compiled:
                return line
            frame_id = frame.number(2)
        return None

    @cached_property
    def _stack_tables(self) -> tuple[list[str], list[str], list[Message], list[Message]]:
        index = self._module.message(17)
        return index.texts(1), index.texts(2), index.messages(3), index.messages(4)

    def _fused(self, instruction: Message) -> Iterator[Message]:
        if instruction.text(2) == "fusion":
            for inner in self._computations[instruction.numbers(38)[0]]:
                yield from self._fused(inner)
        else:
            yield instruction

    def _opcodes(self, instruction: Message) -> tuple[str, ...]:
        """A call of a library goes by what it calls."""
        every = [inner.text(28) or inner.text(2) for inner in self._fused(instruction)]
        return tuple(sorted(set(every) - _FREE)) or (every[-1],)

    def _metadata(self, instruction: Message) -> Message:
        """A fusion may have none of its own. Its last instruction makes its result."""
        candidates = [instruction, *reversed(list(self._fused(instruction)))]
        every = [one.message(7) for one in candidates]
        return next((metadata for metadata in every if metadata.text(2)), every[0])


@cache
def _is_installed(file: str) -> bool:
    path = Path(file)
    ours_and_pythons = Path(__file__).parents[2], Path(sysconfig.get_path("stdlib"))
    is_package = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_package or any(map(path.is_relative_to, ours_and_pythons))


def _arrays(shape: Message) -> Iterator[Message]:
    if shape.number(2) in _DTYPES:
        yield shape
    for part in shape.messages(4):
        yield from _arrays(part)


def _bytes(array: Message) -> int:
    return _DTYPES[array.number(2)][1] * math.prod(array.numbers(3))


def _operand(array: Message) -> Operand:
    dtype, sizes = _DTYPES[array.number(2)][0], tuple(array.numbers(3))
    innermost_first = array.message(5).numbers(1)
    longer_than_one = [axis for axis in innermost_first if sizes[axis] > 1]
    if longer_than_one == sorted(longer_than_one, reverse=True):
        return Operand(dtype, sizes)
    strides = {
        axis: math.prod(sizes[inner] for inner in innermost_first[:place])
        for place, axis in enumerate(innermost_first)
    }
    return Operand(dtype, sizes, tuple(strides[axis] for axis in range(len(sizes))))
