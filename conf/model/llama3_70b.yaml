defaults:
  - tiny

preset: llama3_70b
learning_rate: 1.5e-4
