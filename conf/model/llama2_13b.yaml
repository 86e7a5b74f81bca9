defaults:
  - tiny

preset: llama2_13b
learning_rate: 3.0e-4
