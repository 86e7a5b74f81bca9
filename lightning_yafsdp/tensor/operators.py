"""Sort torch's operators by the rule that they follow, from their schemas and tags. See Note [Rules]."""

import functools
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from lightning_yafsdp.tensor.reductions import REDUCTIONS


class Rule(Enum):
    DECOMPOSE = auto()  # made of other operators; these arrive whole under inference mode
    VIEW = auto()
    RESHAPE_IN_PLACE = auto()
    NO_DATA = auto()
    LIKE = auto()
    ELEMENTWISE = auto()
    UNSCALE = auto()
    REDUCTION = auto()
    GATHER = auto()


# Elementwise, though not tagged pointwise.
_UNTAGGED = {"copy", "zero", "fill", "_to_copy", "masked_fill"}
# Named like elementwise operators, but not.
_MISNAMED = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
_FUSED_OPTIMIZERS = {"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"}


@dataclass(frozen=True, slots=True)
class Operator:
    rule: Rule
    names: tuple[str, ...]  # of its arguments, in order
    written: frozenset[str]  # the arguments that it changes
    over_lists: bool

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs


@functools.cache
def classify(func: Any) -> Operator:
    schema = func._schema
    names = tuple(argument.name for argument in schema.arguments)
    written = frozenset(a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write)
    if func.namespace == "c10d":  # Their schemas don't say what they write.
        return Operator(Rule.GATHER, names, frozenset(names), over_lists=False)
    name = schema.name.partition("::")[2]
    return Operator(_rule(func, name), names, written, over_lists=name.startswith(("_foreach_", "_fused_")))


def _rule(func: Any, name: str) -> Rule:
    base = name.removesuffix("_")
    if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return Rule.DECOMPOSE
    if torch.Tag.inplace_view in func.tags:
        return Rule.RESHAPE_IN_PLACE
    if func.is_view and name not in ("_conj", "_neg_view"):
        return Rule.VIEW
    if name.startswith("new_"):
        return Rule.NO_DATA
    if name in ("zeros_like", "ones_like", "empty_like", "full_like"):
        return Rule.LIKE
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return Rule.UNSCALE
    if name in REDUCTIONS:
        return Rule.REDUCTION
    pointwise = torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
    if pointwise and all(str(result.type) == "Tensor" for result in func._schema.returns):
        return Rule.ELEMENTWISE
    if base in _UNTAGGED or base in _FUSED_OPTIMIZERS or (name.startswith("_foreach_") and base not in _MISNAMED):
        return Rule.ELEMENTWISE
    return Rule.GATHER
