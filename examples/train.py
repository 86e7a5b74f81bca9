"""Train the example Llama from Hydra: `python examples/train.py model=small strategy.zero_stage=2`."""

import hydra
import lightning as L
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig

import lightning_yafsdp
from hardware import choose_hardware


def build_trainer(config: DictConfig) -> L.Trainer:
    return instantiate(
        config.trainer,
        **choose_hardware(config.trainer.accelerator, config.trainer.devices),
        strategy=config.strategy,
        callbacks=[callback for callback in config.callbacks.values() if callback],
        logger=list(config.logger.values()) or False,
        _convert_="all",
    )


@hydra.main(config_path="../conf", config_name="train", version_base="1.3")
def main(config: DictConfig) -> float | None:
    """Return the last validation loss, for Hydra's sweepers to minimise."""
    L.seed_everything(config.seed, verbose=False)
    data = instantiate(config.data)
    trainer = build_trainer(config)
    sweeping = HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN
    if sweeping and not isinstance(trainer.strategy, lightning_yafsdp.YaFSDPStrategy):
        raise ValueError("Lightning's own launcher can't run a sweep. Run this strategy without --multirun.")
    trainer.fit(instantiate(config.model), datamodule=data, ckpt_path=config.ckpt_path)

    if checkpoint := getattr(trainer.checkpoint_callback, "best_model_path", None):
        trainer.print(f"Checkpoint: {checkpoint}")
    if (loss := trainer.callback_metrics.get("val_loss")) is None:
        return None
    trainer.print(f"Validation loss: {loss:.3f} (a uniform guess gives 5.545)")
    return float(loss)


if __name__ == "__main__":
    main()
