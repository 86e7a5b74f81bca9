"""The parts of bench.py: its settings, its strategies, one measured run, and the report.

A *contender* is one of the strategies that are compared, and a *scenario* is a way of training that they all run.
"""
