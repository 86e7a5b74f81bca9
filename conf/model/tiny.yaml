_target_: language_model.LanguageModel
preset: tiny # the shapes are in examples/llama.py
depth: null # the number of blocks; null uses the preset's
learning_rate: 3.0e-3
weight_decay: 0.1
prompt: "The "
sample_bytes: 120
