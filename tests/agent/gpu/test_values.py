"""The writer's arithmetic on indices, against Python's own on every value that the variables can take."""

import itertools
import re

from hypothesis import given
from hypothesis import strategies as st

from tkd_agent.gpu.values import Index, Statements, Variable

TERMS = st.lists(st.tuples(st.integers(1, 6), st.integers(-12, 24)), max_size=3)


def executed(code, text, values):
    """Runs the statements as Python. C's unsigned division differs from it only for a negative number."""

    def python(expression):
        return re.sub(r"\(uint\)(\w+|\(.*\)) ([/%]) (\d+)u", r"unsigned(\1) \2 \3", expression).replace("/", "//")

    def unsigned(number):
        assert number >= 0
        return number

    names = {"true": True, "false": False, "unsigned": unsigned, **values}
    for line in code.top.lines:
        name, expression = re.fullmatch(r"\w+ (\w+) = (.*);", line).groups()
        names[name] = eval(python(expression), names)
    return eval(text, names)


@given(TERMS, st.integers(-30, 30), st.integers(1, 16))
def test_a_division_and_a_comparison_are_exact_and_keep_their_ranges(terms, constant, number):
    code, index = Statements(), Index(constant)
    for position, (high, factor) in enumerate(terms):
        index = index.plus(Index.of(Variable(f"a{position}", 0, high, code.top)).times(factor))
    parts = code.divided(index, number)
    texts = [*(code.scalar(part).text for part in parts), code.is_less(index, Index(number)).text]
    for values in itertools.product(*(range(high + 1) for high, _ in terms)):
        whole = constant + sum(value * factor for value, (_, factor) in zip(values, terms))
        found = executed(code, ", ".join(texts), {f"a{position}": value for position, value in enumerate(values)})
        assert found == (*divmod(whole, number), whole < number)
        assert all(part.low <= value <= part.high for part, value in zip(parts, found))


def test_the_lanes_of_a_vector_share_one_division_and_one_test():
    code = Statements()
    start = Index.of(Variable("thread", 0, 99, code.top)).times(4)
    assert len({code.divided(start.plus(lane), 24)[0] for lane in range(4)}) == 1
    assert len({code.is_less(start.plus(lane), Index(24)) for lane in range(4)}) == 1
