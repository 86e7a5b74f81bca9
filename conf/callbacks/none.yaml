# @package _global_
callbacks: {}
trainer:
  enable_checkpointing: false
