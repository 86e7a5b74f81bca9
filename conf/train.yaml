defaults:
  - _self_
  - model: tiny
  - data: text
  - strategy: yafsdp # comes with the package, so it has no file here
  - trainer: default
  - callbacks: default
  - logger: csv
  - experiment: null

seed: 0
ckpt_path: null # a checkpoint to resume from
output_dir: ${hydra:runtime.output_dir} # the same folder on every rank
param_dtype_for: # the dtype in which strategy=gpu all-gathers weights, by the Trainer's precision
  bf16-mixed: bfloat16
