defaults:
  - tiny

preset: llama3_8b
learning_rate: 3.0e-4
