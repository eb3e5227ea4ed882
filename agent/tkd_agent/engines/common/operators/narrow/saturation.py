"""Rounds a row of floats to bytes, as LLVM's own text. A processor's narrowing instructions keep to the limits."""

from __future__ import annotations

from typing import Collection, Iterator, Sequence

from tkd_agent.engines.common.operators.narrow.dots import mask

_FEWEST_LANES = 4
# For x86's vectors of so many lanes: their extension, and the intrinsics that round, and that pack twice.
_X86 = {
    16: ("avx512bw", "avx512.mask.cvtps2dq.512", "avx512.packssdw.512", "avx512.packuswb.512"),
    8: ("avx2", "avx.cvt.ps2dq.256", "avx2.packssdw", "avx2.packuswb"),
    4: ("sse2", "sse2.cvtps2dq", "sse2.packssdw.128", "sse2.packuswb.128"),
}


def has_form(dtype: str, lanes: int, instructions: Collection[str]) -> bool:
    """Says whether there is a function for so many lanes. Bytes are unsigned on x86, and signed on Arm."""
    return lanes >= _FEWEST_LANES and ("sse2" if dtype == "uint8" else "neon") in instructions


def function_name(lanes: int) -> str:
    return f"tkd_saturate_{lanes}"


def module(lanes: Sequence[int], instructions: Collection[str]) -> str:
    """Returns a module with that function for each number of lanes."""
    lines = []
    for count in lanes:
        lines.append(f"define linkonce_odr hidden <{count} x i8> @{function_name(count)}(<{count} x float> %x) {{")
        lines += [*(_on_arm(count) if "neon" in instructions else _on_x86(count, instructions)), "}"]
    declarations = dict.fromkeys(line for line in lines if line.startswith("declare"))
    return "\n".join([*declarations, *(line for line in lines if line not in declarations)])


def _call(result: str, kind: str, name: str, *operands: str) -> Iterator[str]:
    """Each operand is a type and a value."""
    yield f"declare {kind} @llvm.{name}({', '.join(each.rpartition(' ')[0] for each in operands)})"
    yield f"{result} = call {kind} @llvm.{name}({', '.join(operands)})"


def _on_arm(lanes: int) -> Iterator[str]:
    """Two vectors are narrowed into one of 16 bits, and that into half of one of bytes."""
    given, result, so_far = f"<{lanes} x float>", f"<{lanes} x i8>", "undef"
    for first in range(0, lanes, 8):
        for start in (first, first + 4):
            places = [min(start + lane, lanes - 1) for lane in range(4)]
            yield f"%f{start} = shufflevector {given} %x, {given} undef, {mask(places)}"
            yield from _call(f"%w{start}", "<4 x i32>", "aarch64.neon.fcvtns.v4i32.v4f32", f"<4 x float> %f{start}")
            yield from _call(f"%h{start}", "<4 x i16>", "aarch64.neon.sqxtn.v4i16", f"<4 x i32> %w{start}")
        yield f"%j{first} = shufflevector <4 x i16> %h{first}, <4 x i16> %h{first + 4}, {mask(range(8))}"
        yield from _call(f"%p{first}", "<8 x i8>", "aarch64.neon.sqxtn.v8i8", f"<8 x i16> %j{first}")
        yield f"%o{first} = shufflevector <8 x i8> %p{first}, <8 x i8> undef, {mask([n % 8 for n in range(lanes)])}"
        merged = [n + lanes * (n >= first) for n in range(lanes)]
        yield f"%m{first} = shufflevector {result} {so_far}, {result} %o{first}, {mask(merged)}"
        so_far = f"%m{first}"
    yield f"ret {result} {so_far}"


def _on_x86(lanes: int, instructions: Collection[str]) -> Iterator[str]:
    """Four vectors are packed into one, whose every 16 bytes then have four elements of each."""
    widths = [width for width, (extension, *_) in _X86.items() if extension in instructions]
    width = next((each for each in reversed(widths) if each >= lanes), widths[0])
    _, rounding, first_pack, second_pack = _X86[width]
    floats, words, halves, packed = (
        f"<{width} x float>",
        f"<{width} x i32>",
        f"<{2 * width} x i16>",
        f"<{4 * width} x i8>",
    )
    given, result, so_far = f"<{lanes} x float>", f"<{lanes} x i8>", "undef"
    options = [f"{words} undef", "i16 -1", "i32 4"] if "mask" in rounding else []  # all lanes, rounded as usual
    for first in range(0, lanes, 4 * width):
        starts = range(first, min(first + 4 * width, lanes), width)
        for start in starts:
            places = [min(start + lane, lanes - 1) for lane in range(width)]
            yield f"%f{start} = shufflevector {given} %x, {given} undef, {mask(places)}"
            yield from _call(f"%w{start}", words, f"x86.{rounding}", f"{floats} %f{start}", *options)
        a, b, c, d = (f"{words} %w{starts[n % len(starts)]}" for n in range(4))
        yield from _call(f"%l{first}", halves, f"x86.{first_pack}", a, b)
        yield from _call(f"%h{first}", halves, f"x86.{first_pack}", c, d)
        yield from _call(f"%p{first}", packed, f"x86.{second_pack}", f"{halves} %l{first}", f"{halves} %h{first}")
        own = [divmod((n - first) % (4 * width), width) for n in range(lanes)]
        places = [lane // 4 * 16 + vector * 4 + lane % 4 for vector, lane in own]
        yield f"%o{first} = shufflevector {packed} %p{first}, {packed} undef, {mask(places)}"
        merged = [n + lanes * (n >= first) for n in range(lanes)]
        yield f"%m{first} = shufflevector {result} {so_far}, {result} %o{first}, {mask(merged)}"
        so_far = f"%m{first}"
    yield f"ret {result} {so_far}"
