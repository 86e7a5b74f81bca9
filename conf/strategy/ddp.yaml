# DDP is the baseline. It gives the same losses, with a full copy of the model on every rank.
_target_: lightning.pytorch.strategies.DDPStrategy
gradient_as_bucket_view: true
