"""Run litgpt's own `pretrain` or `finetune_lora` command under YaFSDP, with litgpt's own arguments.

    python examples/litgpt_train.py pretrain pythia-14m --devices 2 ...

STRATEGY in the environment holds the strategy's options as JSON, or `ddp` for the baseline.
"""

import os
import sys
from importlib.util import find_spec
from typing import Any

if not find_spec("litgpt"):
    sys.exit("This example needs litgpt: pip install litgpt")

import litgpt.finetune.lora
import litgpt.pretrain
from jsonargparse import CLI
from lightning.fabric.strategies import DDPStrategy

from arguments import strategy_options
from lightning_yafsdp.fabric import YaFSDPStrategy


class OurStrategy:
    """Takes the place of the strategies that litgpt builds for several devices, and ignores their arguments."""

    def __new__(cls, **_: Any) -> Any:
        choice = os.environ.get("STRATEGY", "{}")
        return DDPStrategy() if choice == "ddp" else YaFSDPStrategy(**strategy_options(choice))


def main() -> None:
    litgpt.pretrain.FSDPStrategy = litgpt.finetune.lora.ModelParallelStrategy = OurStrategy
    CLI({"pretrain": litgpt.pretrain.setup, "finetune_lora": litgpt.finetune.lora.setup})


if __name__ == "__main__":
    main()
