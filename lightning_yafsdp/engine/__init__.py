"""Runs a sharded module: all-gathers its layers, reduce-scatters their gradients, and steps its optimizers.

Start with Note [One training step] in engine.py.
"""
