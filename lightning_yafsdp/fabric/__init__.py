"""The adapter between Lightning Fabric and the runtime: `from lightning_yafsdp.fabric import YaFSDPStrategy`."""

from lightning_yafsdp.fabric.strategy import YaFSDPStrategy

__all__ = ["YaFSDPStrategy"]
