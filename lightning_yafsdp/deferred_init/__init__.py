"""Deferred initialization: build a module without memory, and materialize it one tensor at a time after sharding.

Note [Deferred init]
1. Under `empty_init` the constructor runs as usual, but its matrices are `DeferredTensor`s, which have no memory.
2. recording.py records each op that creates or writes such a tensor, with a seed if the op is random.
   `load_pretrained` records one more kind of op, which reads a tensor from a file.
3. The ops that a tensor's value depends on are its *init graph*. It is plain data, so rank 0 can broadcast it.
4. After sharding, `Materializer` replays the init graph of each parameter of which this rank holds a part. It keeps
   the local shard and frees the full tensor.

A plain meta tensor has no init graph. meta.py records one by running the module's initializers on deferred tensors.
"""

from lightning_yafsdp.deferred_init.materialize import Materializer
from lightning_yafsdp.deferred_init.pretrained import load_pretrained
from lightning_yafsdp.deferred_init.recording import empty_init

__all__ = ["Materializer", "empty_init", "load_pretrained"]
