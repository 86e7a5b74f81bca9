"""Predicts how long a step takes on GPUs, without one. docs/predictions.md has the method and its error.

recorder.py turns a run on fake tensors into a trace of kernels, collectives and waits. replay.py plays that trace on
the streams of a GPU from hardware.py.
"""
