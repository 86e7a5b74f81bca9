defaults:
  - tiny

preset: llama2_70b
learning_rate: 1.5e-4
