defaults:
  - default
  - override /strategy@_global_.strategy: gpu

accelerator: cuda
precision: bf16-mixed
