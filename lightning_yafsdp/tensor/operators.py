"""Classify torch's operators by their schemas and tags. See Note [Dispatch rules]."""

import functools
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from lightning_yafsdp._torch_compat import schema_of
from lightning_yafsdp.tensor.reductions import REDUCTIONS


class Rule(Enum):
    """How an op is run when it has a sharded operand."""

    DECOMPOSE = auto()  # It is made of other ops. Under inference mode, autograd has not decomposed it already.
    VIEW = auto()
    INPLACE_VIEW = auto()  # It changes a tensor's shape or storage, such as `t_`.
    NEW = auto()  # It reads only its operand's dtype and device, such as `new_zeros`.
    LIKE = auto()  # It also reads its operand's shape, such as `zeros_like`.
    ELEMENTWISE = auto()
    UNSCALE = auto()  # It is GradScaler's check for overflow.
    REDUCTION = auto()
    ALL_GATHER = auto()


# These are elementwise, though they are not tagged as pointwise.
_UNTAGGED_ELEMENTWISE = {"copy", "zero", "fill", "_to_copy", "masked_fill"}
# All foreach ops but these are elementwise.
_NOT_ELEMENTWISE = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
_FUSED_OPTIMIZERS = {"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"}


@dataclass(frozen=True, slots=True)
class OpInfo:
    """What dispatch needs to know about one operator."""

    rule: Rule
    names: tuple[str, ...]  # of its arguments, in order
    written: frozenset[str]  # the arguments that it changes
    is_foreach: bool  # It takes lists of tensors, as foreach ops and fused optimizers do.
    name: str  # without its namespace

    @property
    def overwrites(self) -> bool:
        """Whether its result does not depend on the old values of the tensor that it changes."""
        return self.name.removeprefix("_foreach_") in ("copy_", "zero_", "fill_")

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return all arguments of a call by name."""
        return dict(zip(self.names, args, strict=False)) | kwargs


@functools.cache
def written_arguments(func: Any) -> list[tuple[int, str]]:
    """Return the position and the name of each argument that the operator's schema marks as mutated."""
    return [(i, a.name) for i, a in enumerate(schema_of(func).arguments) if a.alias_info and a.alias_info.is_write]


@functools.cache
def classify(func: Any) -> OpInfo:
    schema = schema_of(func)
    names = tuple(argument.name for argument in schema.arguments)
    written = frozenset(name for _, name in written_arguments(func))
    name = schema.name.partition("::")[2]
    if func.namespace == "c10d":  # Their schemas don't say what they write.
        return OpInfo(Rule.ALL_GATHER, names, frozenset(names), is_foreach=False, name=name)
    return OpInfo(_rule(func, name), names, written, is_foreach=name.startswith(("_foreach_", "_fused_")), name=name)


def _rule(func: Any, name: str) -> Rule:
    base = name.removesuffix("_")
    if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return Rule.DECOMPOSE
    if torch.Tag.inplace_view in func.tags:
        return Rule.INPLACE_VIEW
    if func.is_view and name not in ("_conj", "_neg_view"):
        return Rule.VIEW
    if name.startswith("new_"):
        return Rule.NEW
    if name in ("zeros_like", "ones_like", "empty_like", "full_like"):
        return Rule.LIKE
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return Rule.UNSCALE
    if name in REDUCTIONS:
        return Rule.REDUCTION
    pointwise = torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
    if pointwise and all(str(result.type) == "Tensor" for result in schema_of(func).returns):
        return Rule.ELEMENTWISE
    if base in _UNTAGGED_ELEMENTWISE | _FUSED_OPTIMIZERS or (
        name.startswith("_foreach_") and base not in _NOT_ELEMENTWISE
    ):
        return Rule.ELEMENTWISE
    return Rule.ALL_GATHER
