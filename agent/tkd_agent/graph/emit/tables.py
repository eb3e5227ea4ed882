"""Writes a network as the C tables that runtime.h declares."""

from __future__ import annotations

import re
from typing import Iterable, Iterator, List, Sequence, Set, Tuple

from tkd_agent.bands.chains import Chain
from tkd_agent.graph.executable import Argument, Executable, Operand, Platform
from tkd_agent.graph.memory import MemoryPlan

_TINY_BYTES, _TINY_OPERATIONS = 32 << 10, 1 << 18  # a kernel with fewer ends before a second thread could help


def quoted(text: str) -> str:
    """Returns a C string that could end no comment. Octal escapes, unlike hexadecimal ones, stop after three digits."""
    plain = re.compile(r"[A-Za-z0-9_ .,:/-]")
    return '"' + "".join(chr(byte) if plain.match(chr(byte)) else f"\\{byte:03o}" for byte in text.encode()) + '"'


def _array(kind: str, items: Iterable[object]) -> str:
    listed = ", ".join(map(str, items))
    return f"(const {kind}[]){{{listed}}}" if listed else "NULL"


def _included(symbol: str) -> str:
    """A file's bytes, and a zero. x86-64 puts this section last, where a large one keeps nothing out of reach."""
    lines = '.pushsection .lrodata, \\"a\\"', ".balign 4096", f'tkd_{symbol}: .incbin \\"{symbol}\\"', ".byte 0"
    assembly = "\\n".join([*lines, ".popsection"])
    return f'__asm__("{assembly}");\nextern const char tkd_{symbol}[] __attribute__((visibility("hidden")));'


def _tensors(executable: Executable, named: Iterable[Tuple[str, int]]) -> str:
    def describe(name: str, tensor: Argument) -> str:
        shape = _array("int64_t", tensor.shape)
        return f"\n        {{{quoted(name)}, {quoted(tensor.dtype)}, {len(tensor.shape)}, {shape}, {tensor.size}}}"

    return _array("tkd_tensor", (describe(name, executable.tensors[number]) for name, number in named))


def _links(chain: Chain) -> str:
    """Each window lies behind the one before it in a core's scratch memory."""
    links, offset = [], 0
    for link in chain.links:
        windows = _array("struct window", (f"{{{first}, {end}}}" for first, end in link.windows))
        links.append(f"\n            {{{link.footprint.slices}, {link.footprint.slice_bytes}, {offset}, {windows}}}")
        offset += link.window_bytes
    return f"&(const struct chain){{{len(links)}, {len(chain.links[0].windows)}, {_array('struct link', links)}}}"


def _calls(executable: Executable, memory: MemoryPlan, chains: List[Chain], modules: List[str]) -> Iterator[str]:
    starting, steps = {chain.first: chain for chain in chains}, executable.steps
    makers = {steps[chain.first + n].outputs[0]: n for chain in chains for n in range(len(chain.links) - 1)}

    def argument(tensors: List[int], operand: Operand) -> str:
        if operand.tensor is None:
            return f"{{.buffer = -1, .bytes = {operand.bytes}, .number = {operand.number}}}"
        tensor = tensors[operand.tensor]
        shape = executable.tensors[tensor].shape
        home = f".buffer = -1, .link = {makers[tensor]}" if tensor in makers else f".buffer = {memory.homes[tensor]}"
        return f"{{{home}, .rank = {len(shape)}, .shape = {_array('int64_t', shape)}}}"

    def call(tensors: List[int], operands: Sequence[Operand], fields: str) -> str:
        arguments = _array("struct argument", (argument(tensors, operand) for operand in operands))
        return f"\n        {{{len(operands)}, {arguments}, {fields}}}"

    for number, (code, inputs, outputs, label) in enumerate(steps):
        tensors = inputs + outputs
        if code is None:
            continue
        if code.function:
            size = sum(executable.tensors[tensor].size for tensor in tensors)
            fields = {
                "function": code.function,
                "tiny": int(size < _TINY_BYTES and label.operations < _TINY_OPERATIONS),
                "is_copy": int(code.is_copy),
                "loops": _array("int", [*code.loops, 0]),
                "chain": _links(starting[number]) if number in starting else "NULL",
            }
            listed = ", ".join(f".{field} = {value}" for field, value in fields.items())
            yield call(tensors, list(map(Operand, range(len(tensors)))), listed)
        for launch in code.launches:
            grid, block = (", ".join(map(str, sizes)) for sizes in (launch.grid, launch.block))
            place = f".module = {modules.index(code.path)}, .kernel = {quoted(launch.function)}"
            yield call(tensors, launch.operands, f"{place}, .grid = {{{grid}}}, .block = {{{block}}}")


def _streamed(executable: Executable, memory: MemoryPlan) -> Set[int]:
    """Returns the buffers of the inputs that only one pointwise kernel reads."""

    def is_streamed(home: int) -> bool:
        codes = [step.code for step in executable.steps if step.code and home in map(memory.homes.get, step.inputs)]
        return len(codes) == 1 and codes[0].is_pointwise

    return set(filter(is_streamed, (memory.homes[tensor] for tensor in executable.inputs.values())))


def write_tables(
    executable: Executable,
    memory: MemoryPlan,
    chains: List[Chain],
    modules: List[str],
    platform: Platform,
    is_trial: bool,
) -> Iterator[str]:
    """Yields the lines of the file. It includes the files `weights`, and `module_0` and so on, of its own folder."""
    yield '#include "runtime.h"'
    yield from map(_included, ["weights", *(f"module_{number}" for number in range(len(modules)))])
    functions = dict.fromkeys(step.code.function for step in executable.steps if step.code and step.code.function)
    yield from (f"void {function}(void);" for function in functions)
    calls = list(_calls(executable, memory, chains, modules))
    by_tvm = (step for step in executable.steps if step.code and not step.code.is_copy)
    aligned = {memory.homes.get(tensor) for step in by_tvm for tensor in step.inputs + step.outputs}
    constant = {memory.homes[tensor] for tensor in executable.inputs.values() if executable.tensors[tensor].constant}
    streamed, buffers = _streamed(executable, memory), []
    for number, each in enumerate(memory.buffers):
        weights = "NULL" if each.weight is None else f"tkd_weights + {each.offset}"
        flags = ", ".join(str(int(number in some)) for some in (aligned, constant, streamed))
        buffers.append(f"{{{weights}, {each.offset}, {each.size}, {flags}}}")
    fields = {
        "input_count": len(executable.inputs),
        "inputs": _tensors(executable, executable.inputs.items()),
        "input_buffers": _array("int", (memory.homes[tensor] for tensor in executable.inputs.values())),
        "output_count": len(executable.outputs),
        "outputs": _tensors(executable, executable.outputs),
        "output_buffers": _array("int", (memory.homes[tensor] for _, tensor in executable.outputs)),
        "buffer_count": len(buffers),
        "buffers": _array("struct buffer", buffers),
        "module_count": len(modules),
        "modules": _array("struct module", (f"{{tkd_module_{number}}}" for number in range(len(modules)))),
        "call_count": len(calls),
        "calls": _array("struct call", calls),
        "arena_bytes": memory.arena_bytes,
        "weight_bytes": memory.weight_bytes,
        "threads": platform.threads,
        "convention": platform.convention,
        "instructions": quoted(f",{','.join(platform.instructions)},"),
        "is_trial": int(is_trial),
    }
    yield "const struct network network = {"
    yield from (f"    .{field} = {value}," for field, value in fields.items())
    yield "};"
