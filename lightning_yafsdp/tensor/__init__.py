"""ShardedTensor: a tensor that has its full shape, of which this rank holds only a local shard.

Parameters are of this class outside their layer's call, and so are their gradients and optimizer state. See
Note [Dispatch rules] for what ops do with them.
"""

from lightning_yafsdp.tensor.sharded import ShardedTensor

__all__ = ["ShardedTensor"]
