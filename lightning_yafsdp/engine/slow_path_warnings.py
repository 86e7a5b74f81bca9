"""The warnings that a slow path was taken, each with the way back to the fast path."""

import logging

log = logging.getLogger("lightning_yafsdp")

OUTSIDE_CALL = (
    "{name} is used by {reader} outside a call of its layer, so each use copies or gathers it anew. To get back on "
    "the fast path, use it inside `layer(...)`, not through `layer.forward(...)` or another method, or choose `layers` "
    "so that one layer's call covers the use."
)
OUTSIDE_AUTOCAST = (
    "The layer of {name} is called outside autocast, so its fp32 weights are gathered one by one. To get back on the "
    "fast path, call it from a step method, or under `trainer.precision_plugin.forward_context()`."
)
READ_IN_FULL = (
    "{name} is read in full by {reader}, outside the model, which takes an all-gather of its own. If that happens in "
    "every step, do it less often, or use elementwise operators, and norms, sums and extremes of entire tensors, which "
    "need no all-gather."
)
OPTIMIZER_GATHERS = (
    "The optimizer {optimizer} needs all of {name} for {reader}, so every rank gathers it and repeats that work. "
    "The ranks cannot share the work, because {obstacle}. To get back on the fast path, change that, or give "
    "{optimizer} fewer parameters, and the others to an elementwise optimizer such as AdamW."
)
GENERATION = (
    "{name} runs many times without gradients, as in generation, and each pass all-gathers every layer again. To get "
    'back on the fast path, set `memory_budget="auto"`, which keeps layers gathered during such passes, or '
    "`zero_stage=2`, which always does."
)
EXPERTS_GATHERED = (
    "The experts of {name} are all-gathered in backward, because a hook on their parameters, `autograd.grad` or "
    "`create_graph` needs this rank's own gradient of every expert. To get back on the fast path, read `.grad` after "
    "backward instead."
)
VIEW_KEPT = (
    "A view of {name} outlives its layer's call, so that layer now keeps its weights gathered in memory of its own. To "
    "get back on the fast path, return or store a `.clone()`."
)
BUFFER_BUSY = (
    "{name} is still in use when another layer needs its buffer, so a new buffer is allocated. This happens when one "
    "layer calls another: choose `layers` so that none does."
)


class SlowPathWarnings:
    """Logs each kind of warning once in a run."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._given: set[str] = set()

    def warn_once(self, message: str, name: str, **details: str) -> None:
        if self._enabled and message not in self._given:
            self._given.add(message)
            log.warning("YaFSDP slow path: %s", message.format(name=name, **details))
