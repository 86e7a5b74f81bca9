"""`yafsdp plan`: will this model fit on so many GPUs of this size, and with which settings?"""

from lightning_yafsdp.cli.plan.command import add_parser

__all__ = ["add_parser"]
