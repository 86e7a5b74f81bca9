defaults:
  - _self_
  - model: tiny
  - data: text
  - trainer: default
  - strategy: yafsdp # comes with the package, so it has no file here
  - callbacks: default
  - logger: csv
  - experiment: null

seed: 0
ckpt_path: null # a checkpoint to resume from
output_dir: ${hydra:runtime.output_dir} # the same folder on every rank
