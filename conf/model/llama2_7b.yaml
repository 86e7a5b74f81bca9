defaults:
  - tiny

preset: llama2_7b
learning_rate: 3.0e-4
