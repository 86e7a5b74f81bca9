# @package _global_
# Yandex's published setting for Llama 2 70B: 256 A100s of 80 GB, 2,048 tokens on each, 10 layers recomputed.
# Their step was 21.48% shorter than FSDP1's.
# The example Llama has no fused kernels and saves more than theirs, so it fits only with 16 layers recomputed.
defaults:
  - override /model: llama2_70b
  - override /trainer: gpu

data:
  sequence_length: 2048
  batch_size: 1
trainer:
  devices: 8
  num_nodes: 32
strategy:
  activation_checkpointing: 16
