"""The simplifier's rules, by operator. Each spells a call in the operators that both engines read well."""

from __future__ import annotations

from typing import Dict

from tkd_agent.frontend.simplify.rules import (
    arithmetic,
    attention,
    control,
    convolutions,
    features,
    indexing,
    normalisation,
    pools,
    quantised,
    recurrent,
    resampling,
    shapes,
)
from tkd_agent.frontend.simplify.values import Rule

_FAMILIES = (
    arithmetic, attention, control, convolutions, features, indexing, normalisation,
    pools, quantised, recurrent, resampling, shapes,
)  # fmt: skip

RULES: Dict[str, Rule] = {operator: rule for family in _FAMILIES for operator, rule in family.RULES.items()}
