"""Train the example Llama from LightningCLI: `python examples/cli.py fit --model.preset=small`."""

from lightning.pytorch.cli import ArgsType, LightningCLI

import lightning_yafsdp  # noqa: F401 (registers the name "yafsdp")
from byte_data import ByteData
from hardware import choose_hardware
from language_model import LanguageModel

TRAINER_DEFAULTS = {
    "strategy": "yafsdp",
    "max_steps": 600,
    "max_epochs": -1,
    "val_check_interval": 100,
    "check_val_every_n_epoch": None,
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 10,
}


def main(args: ArgsType = None) -> LightningCLI:
    defaults = TRAINER_DEFAULTS | choose_hardware()
    return LightningCLI(LanguageModel, ByteData, trainer_defaults=defaults, seed_everything_default=0, args=args)


if __name__ == "__main__":
    main()
