"""The parameter at rest: a tensor with its true shape, of which this rank holds one range."""

from lightning_yafsdp.tensor.sharded import Sharded

__all__ = ["Sharded"]
