# @package _global_
# Yandex's published setting for Llama 2 34B: 256 A100s of 80 GB, 2,048 tokens on each, 0 layers recomputed.
# Their step was 21.99% shorter than FSDP1's.
defaults:
  - override /model: llama2_34b
  - override /trainer: gpu

data:
  sequence_length: 2048
  batch_size: 1
trainer:
  devices: 8
  num_nodes: 32
strategy:
  activation_checkpointing: 0
