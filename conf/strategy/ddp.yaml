# The baseline: the same losses, with a whole model on every rank.
_target_: lightning.pytorch.strategies.DDPStrategy
gradient_as_bucket_view: true
