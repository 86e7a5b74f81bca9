"""Notices repeated passes without gradients, as in generation, each of which would all-gather every layer again."""

from collections import Counter
from collections.abc import Hashable

from lightning_yafsdp.engine.memory_budget import MemoryBudget
from lightning_yafsdp.engine.slow_path_warnings import GENERATION, SlowPathWarnings

# Fewer passes than this are usually a teacher or a reference model, and not worth a warning.
_PASSES_FOR_WARNING = 8


class NoGradPasses:
    """Under `memory_budget`, such passes keep more units gathered, in the memory that activations will need later."""

    def __init__(self, budget: MemoryBudget | None, warnings: SlowPathWarnings, *, reshards: bool) -> None:
        self._budget, self._warnings, self._reshards = budget, warnings, reshards
        self._calls: Counter[Hashable] = Counter()  # by layer, since the step began or gradients were enabled
        self._passes = 0
        self._has_room = True  # No activations are held.

    def reset(self) -> None:
        """Call this before each step method, and after each training batch."""
        self._calls.clear()
        self._passes, self._has_room = 0, True

    def note_call(self, layer: Hashable, name: str) -> None:
        """Call this before a layer runs without gradients."""
        self._calls[layer] = count = self._calls[layer] + 1
        if count <= self._passes:
            return
        self._passes = count
        if self._budget is not None:
            if count > 1 and self._has_room:
                self._budget.begin_no_grad_pass()
        elif count == _PASSES_FOR_WARNING and self._reshards:
            self._warnings.warn_once(GENERATION, name)

    def note_call_with_gradients(self) -> None:
        if self._has_room or self._passes:
            self._calls.clear()
            self._passes, self._has_room = 0, False
            if self._budget is not None:
                self._budget.end_no_grad()
