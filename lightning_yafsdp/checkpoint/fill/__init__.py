"""Give values to a module that was built without memory, one tensor at a time.

Recipes
-------
Under `empty_init` the constructor runs as usual, but its matrices are `Deferred` tensors. They have no memory, and
note each operator that writes to them, with a seed if it is random. `load_pretrained` adds one more kind of note:
"read these bytes of that file". The notes on a tensor are its recipe. After sharding, `Filler` follows the recipe of
each parameter that this rank holds a range of, keeps the range and drops the rest.

Plain meta tensors have no recipe. They get one by running the module's initialisers on deferred stand-ins.
"""

from lightning_yafsdp.checkpoint.fill.filler import Filler
from lightning_yafsdp.checkpoint.fill.pretrained import load_pretrained
from lightning_yafsdp.checkpoint.fill.recording import empty_init

__all__ = ["Filler", "empty_init", "load_pretrained"]
