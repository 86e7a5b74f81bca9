# @package _global_
# A run of a few seconds that checks whether an installation works.
model:
  sample_bytes: 8
data:
  sequence_length: 32
trainer:
  max_steps: 4
  val_check_interval: 2
  limit_val_batches: 2
  log_every_n_steps: 1
