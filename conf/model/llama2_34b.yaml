defaults:
  - tiny

preset: llama2_34b
learning_rate: 1.5e-4
