"""Writes a network as C tables, and links them with its kernels, its weights and the runtime into a library."""

from __future__ import annotations

import re
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Iterable, Iterator, List, Optional, Sequence, Tuple

import numpy as np

from tkd_agent.bands.chains import Chain, as_one_step, find_chains
from tkd_agent.frontend.weights import write_array
from tkd_agent.graph.executable import CPU, Argument, Code, Executable, Label, Operand, Platform, Step
from tkd_agent.graph.memory import MemoryPlan, plan_memory
from tkd_agent.runtime import toolchain
from tkd_core.jobs.native import DEFAULT_NAME, header_file, library_file, prefix_of

TVM_ENTRY = "tkd_network"  # the function in tvm.c

_TINY_BYTES, _TINY_OPERATIONS = 32 << 10, 1 << 18  # a kernel with fewer ends before a second thread could help
_FOR_TVM = f"*{TVM_ENTRY}", "__TVMAPISetLastError", "__tvm_dev_mblob", "__tvm_ffi__library_*"
_API = """
const tkd_tensor *tkd_inputs(int *count) { if (count) *count = network.input_count; return network.inputs; }
const tkd_tensor *tkd_outputs(int *count) { if (count) *count = network.output_count; return network.outputs; }
int tkd_create(tkd_model **model, int threads) { return model_create(model, threads); }
int tkd_run(tkd_model *model, const void *const *in, void *const *out) { return model_run(model, in, out); }
void tkd_destroy(tkd_model *model) { model_destroy(model); }
int tkd_profile(tkd_model *m, const void *const *in, void *const *out, double *marks, int calls) {
    return model_profile(m, in, out, marks, calls);
}
const char *tkd_error(int status) { return model_error(status); }
"""
_TRIAL_API = """
int tkd_time(tkd_model *model, const void *const *in, int n, double *s) { return model_time(model, in, n, s); }
void tkd_rest(tkd_model *model) { model_rest(model); }
int tkd_describe(struct limits *limits) { return model_describe(limits); }
"""
_FUNCTIONS = "inputs", "outputs", "create", "run", "destroy", "error", "profile", "time", "rest", "describe"


def write_library(
    executable: Executable, platform: Platform, path: Path, name: str = DEFAULT_NAME, tvm_objects: Sequence[str] = ()
) -> None:
    """Links a network's library. Plain TVM loads it too if it has `tvm_objects`, which describe it to TVM.

    The header travels in a zip archive at the library's end.
    """
    _link(executable, platform, path, name, tvm_objects, is_trial=False)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(zipfile.ZipInfo(header_file(name)), _header(executable, name))


def write_trial(
    code: Optional[Code],
    arguments: Sequence[Argument],
    platform: Platform,
    path: Path,
    results: int = 0,
    operations: int = 0,
) -> None:
    """Links a library of one kernel, or of none, that can be timed. Its inputs are all of the kernel's tensors.

    The last `results` of them are its outputs too.
    """
    numbers = list(range(len(arguments)))
    executable = Executable(
        tensors=list(arguments),
        inputs={str(number): number for number in numbers},
        outputs=[(str(number), number) for number in numbers[len(numbers) - results :]],
        steps=[Step(code, numbers, [], Label(operations=operations))] if code else [],
        weight=lambda _: np.zeros(0),
    )
    _link(executable, platform, path, DEFAULT_NAME, (), is_trial=True)


def _link(
    executable: Executable, platform: Platform, path: Path, name: str, tvm_objects: Sequence[str], is_trial: bool
) -> None:
    executable = _with_temporaries(executable)
    inputs, outputs = list(executable.inputs.values()), [tensor for _, tensor in executable.outputs]
    chains, steps = find_chains(executable, platform.threads, platform.cache_bytes), list(executable.steps)
    for chain in reversed(chains):
        steps[chain.first : chain.end] = [as_one_step(steps[chain.first : chain.end])]
    memory = plan_memory(executable.tensors, inputs, steps, outputs)
    files = list(dict.fromkeys(step.code.path for step in executable.steps if step.code))
    objects, modules = (files, []) if platform.backend == CPU else ([], files)
    api = _API + _TRIAL_API if is_trial else _API
    api = re.sub(rf"\btkd_(?=({'|'.join(_FUNCTIONS)})\()", f"{prefix_of(name)}_", api)
    exported = [f"{prefix_of(name)}_{function}" for function in _FUNCTIONS]
    if tvm_objects:
        objects = [*objects, *tvm_objects, str(toolchain.SOURCES / "tvm.c")]
        exported += _FOR_TVM
    # The generated file names only files of this folder, so no path of a user's is ever part of C.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        folder = Path(scratch)
        _write_weights(executable, memory, folder / "weights")
        for number, module in enumerate(modules):
            shutil.copyfile(module, folder / f"module_{number}")
        tables = _tables(executable, memory, chains, modules, platform, is_trial)
        (folder / "network.c").write_text("\n".join([*tables, api]))
        runtime = toolchain.runtime_object(platform.backend, path.parent)
        toolchain.link(["network.c", str(runtime), *objects], exported, library_file(name), path, folder)


def _with_temporaries(executable: Executable) -> Executable:
    """To the memory plan, they are outputs that nothing reads."""
    tensors, steps = list(executable.tensors), []
    for step in executable.steps:
        first = len(tensors)
        tensors += [Argument("uint8", (size,)) for size in (step.code.temporaries if step.code else ())]
        steps.append(step._replace(outputs=[*step.outputs, *range(first, len(tensors))]))
    return executable._replace(tensors=tensors, steps=steps)


def _write_weights(executable: Executable, memory: MemoryPlan, path: Path) -> None:
    with path.open("wb") as file:
        for buffer in memory.buffers:
            if buffer.weight is not None:
                values = np.asarray(executable.weight(buffer.weight))
                if values.nbytes != buffer.size:
                    raise ValueError(f"a weight has {values.nbytes} bytes, and its kernel takes {buffer.size}")
                file.seek(buffer.offset)
                write_array(file, values)
        file.truncate(memory.weight_bytes + 1)  # the assembler warns of an empty file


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


def _tables(
    executable: Executable,
    memory: MemoryPlan,
    chains: List[Chain],
    modules: List[str],
    platform: Platform,
    is_trial: bool,
) -> Iterator[str]:
    yield '#include "runtime.h"'
    yield from map(_included, ["weights", *(f"module_{number}" for number in range(len(modules)))])
    functions = dict.fromkeys(step.code.function for step in executable.steps if step.code and step.code.function)
    yield from (f"void {function}(void);" for function in functions)
    calls = list(_calls(executable, memory, chains, modules))
    by_tvm = (step for step in executable.steps if step.code and not step.code.is_copy)
    aligned = {memory.homes.get(tensor) for step in by_tvm for tensor in step.inputs + step.outputs}
    constant = {memory.homes[tensor] for tensor in executable.inputs.values() if executable.tensors[tensor].constant}
    buffers = []
    for number, each in enumerate(memory.buffers):
        weights = "NULL" if each.weight is None else f"tkd_weights + {each.offset}"
        buffers.append(
            f"{{{weights}, {each.offset}, {each.size}, {int(number in aligned)}, {int(number in constant)}}}"
        )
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


def _header(executable: Executable, name: str) -> str:
    """model.h under the library's name, with a comment that lists its tensors."""
    text = (toolchain.SOURCES / "model.h").read_text()
    text = text.replace("tkd_", f"{prefix_of(name)}_").replace("TKD_MODEL_H", f"TKD_{name}_H")
    first, _, rest = text.replace("-lmodel", f"-l{name}").partition(" */\n")
    lines = [first, " *"]
    for role, named in (("input", list(executable.inputs.items())), ("output", executable.outputs)):
        for position, (label, number) in enumerate(named):
            tensor = executable.tensors[number]
            lines.append(f" * {role} {position}: {quoted(label)}, {tensor.dtype} {list(tensor.shape)}")
    return "\n".join([*lines, " */", rest])
