"""Fine-tune a Hugging Face causal language model on your text. Run the same command again to resume."""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy

if not (find_spec("transformers") and find_spec("peft")):
    sys.exit("This example needs transformers and peft: pip install '.[finetune]'")

from transformers import AutoConfig, AutoTokenizer

from arguments import positive, strategy_options
from finetune_files import export, find_model, read_tokens
from finetune_model import FineTune, load_model
from hardware import choose_hardware
from lightning_yafsdp import YaFSDPStrategy
from memory import PeakMemory
from recipe import ValidateAtEnd
from token_data import TokenData


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    add("data", help="a text or JSON Lines file, or a folder of them")
    add("--output", type=Path, default=Path("outputs/finetune"), help="folder for the checkpoint, logs and export")
    add("--lora-rank", type=positive, help="train LoRA adapters of this rank, instead of all weights")
    add("--quantize", action="store_true", help="QLoRA: keep the frozen weights in 4 bits, with bitsandbytes")
    add("--learning-rate", type=float, help="if unset, 2e-5, or 2e-4 with LoRA")
    add("--steps", type=positive, default=200, help="the total number of optimizer steps")
    add("--batch-size", type=positive, default=1, help="samples in each rank's batch")
    add("--accumulate", type=positive, default=1, help="batches per optimizer step")
    add("--sequence-length", type=positive, default=512, help="tokens in a sample")
    add("--eval-every", type=positive, default=50, help="steps between evaluations, each followed by a checkpoint")
    add("--eval-batches", type=positive, default=20, help="the maximum number of validation batches per rank")
    add("--validation-share", type=float, default=0.05, help="the final fraction of the text to validate on")
    add("--field", default="text", help="the key that holds the text of a JSON record")
    add("--encoding", default="utf-8", help="the encoding of files that have no byte-order mark")
    add("--seed", type=int, default=0, help="the seed for shuffling and for initializing the adapters")
    add("--strategy", choices=["yafsdp", "ddp"], default="yafsdp", help="ddp is the baseline for comparison")
    add("--options", type=strategy_options, default={}, help="YaFSDPStrategy's options, as JSON")
    add("--accelerator", choices=["auto", "cpu", "cuda"], default="auto", help="auto uses GPUs if there are any")
    add("--devices", type=positive, help="ranks on each node; if unset, all GPUs or 2 on the CPU")
    add("--nodes", type=positive, default=1, help="the number of nodes, which must share the output folder")
    add("--precision", choices=["32-true", "bf16-mixed"], help="if unset, bf16-mixed on GPUs and 32-true on the CPU")
    args = parser.parse_args(argv)
    if args.options and args.strategy != "yafsdp":
        parser.error("--options applies only to YaFSDP. Leave it out with --strategy ddp.")
    if args.options.get("checkpoint_format", "file") != "file" and args.lora_rank:
        parser.error("Adapters can only be exported from a single-file checkpoint. Leave checkpoint_format out.")
    if args.quantize and not args.lora_rank:
        parser.error("Quantized weights cannot be trained, so --quantize needs --lora-rank.")
    if args.quantize and not find_spec("bitsandbytes"):
        parser.error("--quantize needs bitsandbytes: pip install '.[bitsandbytes]'")
    if args.learning_rate is None:
        args.learning_rate = 2e-4 if args.lora_rank else 2e-5
    if Path(args.model).expanduser().exists():
        args.model = str(Path(args.model).expanduser().resolve())
    return args


def build_trainer(args: argparse.Namespace) -> L.Trainer:
    hardware = choose_hardware(args.accelerator, args.devices or "auto")
    sharded = args.strategy == "yafsdp"
    return L.Trainer(
        **hardware,
        num_nodes=args.nodes,
        strategy=YaFSDPStrategy(**args.options) if sharded else DDPStrategy(gradient_as_bucket_view=True),
        precision=args.precision or ("32-true" if hardware["accelerator"] == "cpu" else "bf16-mixed"),
        max_steps=args.steps,
        max_epochs=-1,
        accumulate_grad_batches=args.accumulate,
        gradient_clip_val=1.0,
        val_check_interval=args.eval_every * args.accumulate,
        check_val_every_n_epoch=None,
        limit_val_batches=args.eval_batches,
        num_sanity_val_steps=0,
        callbacks=[
            ModelCheckpoint(args.output / "checkpoints", "last", enable_version_counter=False),
            TQDMProgressBar(),
            ValidateAtEnd(),
        ],
        logger=CSVLogger(args.output, name="logs", flush_logs_every_n_steps=1),
        log_every_n_steps=1,
    )


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    L.seed_everything(args.seed, verbose=False)
    try:
        folder = find_model(args.model)
        positions = getattr(AutoConfig.from_pretrained(folder), "max_position_embeddings", None)
        if positions and args.sequence_length > positions:
            raise ValueError(f"{args.model} takes {positions} tokens at most. Give a smaller --sequence-length.")
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokens = read_tokens(args.data, tokenizer, args.field, args.encoding)
        data = TokenData(tokens, args.data, args.sequence_length, args.batch_size, args.validation_share, args.seed)
    except ValueError as error:
        sys.exit(str(error))

    trainer, memory = build_trainer(args), PeakMemory()
    run_settings = {"model": args.model, "the number of tokens": len(tokens)} | {
        f"--{key.replace('_', '-')}": getattr(args, key)
        for key in ("lora_rank", "learning_rate", "sequence_length", "validation_share", "seed")
    }
    run_settings["--quantize"] = args.quantize or None  # An older checkpoint has no such entry.
    model = load_model(folder, trainer, args.lora_rank, args.quantize)
    module = FineTune(model, args.learning_rate, run_settings, memory)
    checkpoint = args.output / "checkpoints" / "last.ckpt"
    resume_from = checkpoint if checkpoint.exists() else None
    if resume_from is None:
        (before,) = trainer.validate(module, datamodule=data, verbose=False)
        trainer.print(f"Validation loss before: {before['val_loss']:.5f}")
    trainer.fit(module, datamodule=data, ckpt_path=resume_from)

    if "val_loss" in trainer.callback_metrics:
        trainer.print(f"Validation loss after: {trainer.callback_metrics['val_loss']:.5f}")
    device = trainer.strategy.root_device
    peak = trainer.strategy.reduce(torch.tensor(memory.read(device), device=device), reduce_op="max")
    trainer.print(f"Peak memory of a rank: {peak / 1e6:,.0f} MB")
    if trainer.is_global_zero:
        tokenizer.save_pretrained(args.output / "export")
        export(module.model, args.model, folder, checkpoint, args.output / "export")
        print(f"Exported to {args.output / 'export'}")


if __name__ == "__main__":
    main()
