"""The largest models and clusters that `yafsdp plan` takes. Each limit is far above real use."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

RANKS, TOKENS, LAYERS, WIDTH, LABELS, MODULES = 1 << 20, 1 << 24, 1 << 10, 1 << 28, 1 << 20, 1 << 17

# The names that configs and factories give to these numbers.
_LAYERS = re.compile(r"(\w*_)?(layers?|blocks|depth)")
_WIDTHS = re.compile(
    r"(\w*_)?((hidden|intermediate|vocab)_size|dim|width|embd|heads?|experts|d_model|d_ff|features|position_embeddings)"
)
_NEVER_ZERO = ("num_hidden_layers", "n_layer", "hidden_size", "vocab_size")


def check_entries(entries: Mapping[str, Any]) -> None:
    """Check the entries of a config, or the arguments of a factory."""
    for key, value in entries.items():
        if isinstance(value, Mapping):
            check_entries(value)
        elif type(value) in (int, float):
            # An entry such as `vision_feature_layer` is an index, which may be negative.
            is_count = _LAYERS.fullmatch(key) and not (key.endswith("_layer") and key != "n_layer")
            limit = LAYERS if is_count else WIDTH if _WIDTHS.fullmatch(key) else None
            limit, least = LABELS if key == "num_labels" else limit, int(key in _NEVER_ZERO)
            if limit is not None and not least <= value <= limit:
                raise ValueError(f"{key}={value} is not allowed. Use a number from {least} to {limit:,}.")


@contextmanager
def counting_modules() -> Iterator[None]:
    """Stop a model that grows without end for any other reason."""
    counter = count()

    def note(*_: Any) -> None:
        if next(counter) > MODULES:
            raise ValueError(f"the model has more than {MODULES:,} modules, which is the limit.")

    with register_module_module_registration_hook(note):
        yield
