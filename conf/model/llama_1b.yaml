defaults:
  - tiny

preset: llama_1b
learning_rate: 4.0e-4
