"""Links a network's tables with its kernels, its weights and the runtime into a library."""

from __future__ import annotations

import re
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import List, Optional, Sequence

import numpy as np

from tkd_agent.bands.chains import Chain, as_one_step, find_chains
from tkd_agent.frontend.weights import write_array
from tkd_agent.graph.emit.tables import quoted, write_tables
from tkd_agent.graph.executable import CPU, Argument, Code, Executable, Label, Platform, Step
from tkd_agent.graph.memory import MemoryPlan, plan_memory
from tkd_agent.runtime import toolchain
from tkd_core.jobs.native import DEFAULT_NAME, header_file, library_file, prefix_of

TVM_ENTRY = "tkd_network"  # the function in tvm.c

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
) -> List[Chain]:
    """Links a network's library. Plain TVM loads it too if it has `tvm_objects`, which describe it to TVM.

    The header travels in a zip archive at the library's end. It returns the chains that the library runs.
    """
    chains = _link(executable, platform, path, name, tvm_objects, is_trial=False)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(zipfile.ZipInfo(header_file(name)), _header(executable, name))
    return chains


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
) -> List[Chain]:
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
        tables = write_tables(executable, memory, chains, modules, platform, is_trial)
        (folder / "network.c").write_text("\n".join([*tables, api]))
        runtime = toolchain.runtime_object(platform.backend, path.parent)
        toolchain.link(["network.c", str(runtime), *objects], exported, library_file(name), path, folder)
    return chains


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
