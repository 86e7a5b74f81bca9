defaults:
  - tiny

preset: small
learning_rate: 1.0e-3
