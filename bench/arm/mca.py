"""What llvm-mca's model of a processor says of a kernel's inner loop. It is a model, and measures nothing.

The model has no caches and no branch misses: every load hits, and the loop runs for ever.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sysconfig
from functools import lru_cache
from pathlib import Path
from typing import List, NamedTuple, Sequence

# LLVM gives a Cortex-A76 the A57's model, which has half of its arithmetic. The Neoverse N1 is the A76 for servers.
MODELS = {"cortex-a57": "cortex-a57", "cortex-a72": "cortex-a72", "cortex-a76": "neoverse-n1"}

_ITERATIONS = 100
_LINE = re.compile(r"^ *([0-9a-f]+):\s+(\S.*?)\s*(?://.*)?$", re.MULTILINE)
_BRANCH = re.compile(r"((?:b|b\.\w+|cbn?z|tbn?z)\s.*?)0x([0-9a-f]+) <.*>")
_PRODUCT = re.compile(r"fmla\s+v\d+\.(\d+)([sh])")
_ON_THE_STACK = re.compile(r"st(r|ur|p)\s+[qdsh]\d+,.*\[(sp|x29)\b")


class InnerLoop(NamedTuple):
    """The loop of a kernel that has the most multiply-adds, among those with no loop inside."""

    share: float  # of the processor's rate of multiply-adds
    by_lane: float  # the share of them that take one lane of a register
    registers: int
    spills: int  # stores of vector registers to the stack
    instructions: Sequence[str]


def inner_loop(code: Path, processor: str) -> InnerLoop:
    """Reads the object file of one kernel."""
    body = max(_innermost_loops(code), key=_vectors, default=[])
    products = [line for line in body if _PRODUCT.match(line)]
    if not products:
        return InnerLoop(0, 0, 0, 0, body)
    peak = _peak(processor, "8h" if any(".8h" in line for line in products) else "4s")
    return InnerLoop(
        share=_rate(body, processor) / peak,
        by_lane=sum("[" in line for line in products) / len(products),
        registers=len(set(re.findall(r"\b[vqdsh](\d+)\b", " ".join(body)))),
        spills=sum(bool(_ON_THE_STACK.match(line)) for line in body),
        instructions=body,
    )


def _tool(name: str) -> str:
    """It is the Ansor engine's, or that in LLVM_BIN. A system's own may be too old to have a model of the N1."""
    return os.path.join(os.environ.get("LLVM_BIN", f"{sysconfig.get_path('purelib')}/llvm/bin"), name)


def _innermost_loops(code: Path) -> List[List[str]]:
    listing = subprocess.check_output([_tool("llvm-objdump"), "-dj.text", "--no-show-raw-insn", str(code)], text=True)
    lines = {int(address, 16): text for address, text in _LINE.findall(listing)}
    targets = {address: int(found[2], 16) for address, text in lines.items() if (found := _BRANCH.fullmatch(text))}
    spans = [(target, address) for address, target in targets.items() if target <= address]
    innermost = [(a, b) for a, b in spans if not any(a <= c and d < b for c, d in spans)]
    return [[_BRANCH.sub(r"\1.", lines[at]) for at in range(first, last + 4, 4)] for first, last in innermost]


def _vectors(body: Sequence[str]) -> float:
    """Counts the multiply-adds in whole vectors."""
    return sum(int(found[1]) / (4 if found[2] == "s" else 8) for found in map(_PRODUCT.match, body) if found)


def _rate(body: Sequence[str], processor: str) -> float:
    """Returns the vectors of multiply-adds in a cycle."""
    options = "-mtriple=aarch64", f"-mcpu={MODELS[processor]}", f"-iterations={_ITERATIONS}", "-json"
    text = "\n".join(re.sub(r"0x[0-9a-f]+ <.*>", ".", line) for line in body)
    done = subprocess.run([_tool("llvm-mca"), *options], input=text, capture_output=True, text=True, check=True)
    (region,) = json.loads(done.stdout)["CodeRegions"]
    return _ITERATIONS * _vectors(body) / float(region["SummaryView"]["TotalCycles"])


@lru_cache(maxsize=None)
def _peak(processor: str, lanes: str) -> float:
    return _rate([f"fmla v{n}.{lanes}, v30.{lanes}, v31.{lanes}" for n in range(30)], processor)
