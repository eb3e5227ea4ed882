"""Each processor's dot products of words, as LLVM's own text, which TVM links into a kernel and LLVM inlines.

TVM has no type for LLVM's bfloat, and LLVM reads text with the older signatures of its intrinsics too. Every form for
integers is exact: none has a sum of 16 bits that could saturate.
"""

from __future__ import annotations

from typing import Collection, Dict, Iterator, List, Sequence, Tuple

from tkd_agent.frontend.narrow.kernel import Dot

_Form = Tuple[str, str]  # declarations, and a body that makes %r from the sums %s and the words %a and %b

_PMADDWD = {4: ("sse2", "sse2.pmadd.wd"), 8: ("avx2", "avx2.pmadd.wd"), 16: ("avx512bw", "avx512.pmaddw.d.512")}


def _splat(lanes: int, element: str, value: int) -> str:
    """Returns a vector with one value in every lane."""
    return f"<{', '.join([f'{element} {value}'] * lanes)}>"


def mask(places: Sequence[int]) -> str:
    """Returns the operand of a shuffle that picks those lanes."""
    return f"<{len(places)} x i32> <{', '.join(f'i32 {place}' for place in places)}>"


def _one_instruction(name: str, sums: str, operands: str, lanes: int) -> _Form:
    return (
        f"declare {sums} @llvm.{name}({sums}, {operands}, {operands})",
        f"""%x = bitcast <{lanes} x i32> %a to {operands}
            %w = bitcast <{lanes} x i32> %b to {operands}
            %r = call {sums} @llvm.{name}({sums} %s, {operands} %x, {operands} %w)""",
    )


def _by_pairs(lanes: int) -> _Form:
    """x86 with no VNNI widens the even bytes and the odd ones, and multiplies each as pairs of 16 bits."""
    words, halves, name = f"<{lanes} x i32>", f"<{2 * lanes} x i16>", f"@llvm.x86.{_PMADDWD[lanes][1]}"
    eight = _splat(2 * lanes, "i16", 8)
    return (
        f"declare {words} {name}({halves}, {halves})",
        f"""%x = bitcast {words} %a to {halves}
            %w = bitcast {words} %b to {halves}
            %xe = and {halves} %x, {_splat(2 * lanes, "i16", 255)}
            %xo = lshr {halves} %x, {eight}
            %up = shl {halves} %w, {eight}
            %we = ashr {halves} %up, {eight}
            %wo = ashr {halves} %w, {eight}
            %even = call {words} {name}({halves} %xe, {halves} %we)
            %odd = call {words} {name}({halves} %xo, {halves} %wo)
            %both = add {words} %even, %odd
            %r = add {words} %s, %both""",
    )


def _by_widening(kind: Dot) -> _Form:
    """NEON with no `sdot` multiplies bytes into 16 bits. Only -128 times -128, twice over, does not fit those."""
    products = "\n".join(
        f"""%x{half} = shufflevector <16 x i8> %x, <16 x i8> undef, {mask(range(8 * half, 8 * half + 8))}
            %w{half} = shufflevector <16 x i8> %w, <16 x i8> undef, {mask(range(8 * half, 8 * half + 8))}
            %p{half} = call <8 x i16> @llvm.aarch64.neon.smull.v8i16(<8 x i8> %x{half}, <8 x i8> %w{half})"""
        for half in range(2)
    )
    widen = "<4 x i32> @llvm.aarch64.neon.saddlp.v4i32.v8i16"
    if kind == Dot.SYMMETRIC:
        sums = f"""%pairs = call <8 x i16> @llvm.aarch64.neon.addp.v8i16(<8 x i16> %p0, <8 x i16> %p1)
                   %fours = call {widen}(<8 x i16> %pairs)"""
    else:
        sums = f"""%q0 = call {widen}(<8 x i16> %p0)
                   %q1 = call {widen}(<8 x i16> %p1)
                   %fours = call <4 x i32> @llvm.aarch64.neon.addp.v4i32(<4 x i32> %q0, <4 x i32> %q1)"""
    return (
        f"""declare <8 x i16> @llvm.aarch64.neon.smull.v8i16(<8 x i8>, <8 x i8>)
            declare <8 x i16> @llvm.aarch64.neon.addp.v8i16(<8 x i16>, <8 x i16>)
            declare <4 x i32> @llvm.aarch64.neon.addp.v4i32(<4 x i32>, <4 x i32>)
            declare {widen}(<8 x i16>)""",
        f"""%x = bitcast <4 x i32> %a to <16 x i8>
            %w = bitcast <4 x i32> %b to <16 x i8>
            {products}
            {sums}
            %r = add <4 x i32> %s, %fours""",
    )


def _by_shifts(kind: Dot, lanes: int) -> _Form:
    """Any processor can take the words apart."""
    words, sums, count = f"<{lanes} x i32>", _sums(kind, lanes), 2 if kind == Dot.BFLOAT16 else 4
    lines, bits = [f"%s0 = bitcast {sums} %s to {sums}"], 32 // count
    for part in range(count):
        for name, shift in (("a", "lshr" if kind == Dot.UNSIGNED else "ashr"), ("b", "ashr")):
            lines.append(f"%{name}u{part} = shl {words} %{name}, {_splat(lanes, 'i32', 32 - bits * (part + 1))}")
            if kind == Dot.BFLOAT16:
                lines.append(f"%{name}m{part} = and {words} %{name}u{part}, {_splat(lanes, 'i32', -1 << bits)}")
                lines.append(f"%{name}{part} = bitcast {words} %{name}m{part} to {sums}")
            else:
                lines.append(f"%{name}{part} = {shift} {words} %{name}u{part}, {_splat(lanes, 'i32', 32 - bits)}")
        prefix, total = "f" if kind == Dot.BFLOAT16 else "", "%r" if part == count - 1 else f"%s{part + 1}"
        lines += [
            f"%p{part} = {prefix}mul {sums} %a{part}, %b{part}",
            f"{total} = {prefix}add {sums} %s{part}, %p{part}",
        ]
    return "", "\n".join(lines)


def _element(kind: Dot) -> str:
    return "float" if kind == Dot.BFLOAT16 else "i32"


def _sums(kind: Dot, lanes: int) -> str:
    return f"<{lanes} x {_element(kind)}>"


def _forms(kind: Dot, instructions: Collection[str]) -> Dict[int, _Form]:
    """Returns the processor's best form for each width of vector that it has."""
    widths = [lanes for lanes, (extension, _) in _PMADDWD.items() if extension in instructions]
    if kind == Dot.BFLOAT16 and "avx512bf16" in instructions:
        name = "x86.avx512bf16.dpbf16ps"
        return {n: _one_instruction(f"{name}.{32 * n}", _sums(kind, n), f"<{2 * n} x bfloat>", n) for n in widths}
    if kind == Dot.UNSIGNED and {"avx512vnni", "avxvnni"} & set(instructions):
        name = "x86.avx512.vpdpbusd"
        return {n: _one_instruction(f"{name}.{32 * n}", _sums(kind, n), _sums(kind, n), n) for n in widths}
    if kind == Dot.UNSIGNED and widths:
        return {lanes: _by_pairs(lanes) for lanes in widths}
    if kind in (Dot.SIGNED, Dot.SYMMETRIC) and "dotprod" in instructions:
        return {4: _one_instruction("aarch64.neon.sdot.v4i32.v16i8", _sums(kind, 4), "<16 x i8>", 4)}
    if kind in (Dot.SIGNED, Dot.SYMMETRIC) and "neon" in instructions:
        return {4: _by_widening(kind)}
    return {4: _by_shifts(kind, 4)}


def function_name(kind: Dot, lanes: int) -> str:
    """Names the function that takes so many sums and pairs of words, and returns the sums with their products added."""
    return f"tkd_dot_{kind.value}_{lanes}"


def module(kind: Dot, lanes: Sequence[int], instructions: Collection[str]) -> str:
    """Returns a module with that function for each number of lanes."""
    forms = _forms(kind, instructions)
    parts: List[str] = []
    for width, (declarations, body) in forms.items():
        sums, words = _sums(kind, width), f"<{width} x i32>"
        heading = f"define internal {sums} @tkd_dot_{width}({sums} %s, {words} %a, {words} %b) alwaysinline"
        parts += [declarations, f"{heading} {{", body, f"ret {sums} %r", "}"]
    return "\n".join([*parts, *(line for count in lanes for line in _in_vectors(kind, count, sorted(forms)))])


def _in_vectors(kind: Dot, lanes: int, widths: Sequence[int]) -> Iterator[str]:
    """A row of any length is cut into the processor's vectors. The last may repeat a lane to fill itself."""
    sums, words = _sums(kind, lanes), f"<{lanes} x i32>"
    total, word = (sums, words) if lanes > 1 else (_element(kind), "i32")
    yield f"define linkonce_odr hidden {total} @{function_name(kind, lanes)}({total} %gs, {word} %ga, {word} %gb) {{"
    operands = ("s", total, sums), ("a", word, words), ("b", word, words)
    yield from (f"%{name} = bitcast {given} %g{name} to {vector}" for name, given, vector in operands)
    first, so_far = 0, "%s"
    while first < lanes:
        width = next((each for each in widths if each >= lanes - first), widths[-1])
        own, part = _sums(kind, width), f"<{width} x i32>"
        taken = mask([min(first + lane, lanes - 1) for lane in range(width)])
        spread = mask([(lane - first) % width for lane in range(lanes)])
        merged = mask([lane + lanes * (first <= lane < first + width) for lane in range(lanes)])
        for name, _, vector in operands:
            yield f"%{name}{first} = shufflevector {vector} %{name}, {vector} undef, {taken}"
        yield f"%r{first} = call {own} @tkd_dot_{width}({own} %s{first}, {part} %a{first}, {part} %b{first})"
        yield f"%w{first} = shufflevector {own} %r{first}, {own} undef, {spread}"
        yield f"%m{first} = shufflevector {sums} {so_far}, {sums} %w{first}, {merged}"
        first, so_far = first + width, f"%m{first}"
    yield from (f"%r = bitcast {sums} {so_far} to {total}", f"ret {total} %r", "}")
