"""Argument types for the command lines of the benchmarks and of finetune.py."""

import json
from argparse import ArgumentTypeError
from typing import Any

from lightning_yafsdp import YaFSDPStrategy


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not an integer of 1 or more.")
    return int(text)


def strategy_options(text: str) -> dict[str, Any]:
    """Parse YaFSDPStrategy's arguments, and have the strategy check them before any rank starts."""
    try:
        options = json.loads(text)
    except json.JSONDecodeError:
        options = None
    if not isinstance(options, dict):
        raise ArgumentTypeError(f"""{text} is not a JSON object. Write it like '{{"zero_stage": 2}}'.""")
    try:
        YaFSDPStrategy(**options)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return options
