"""The adapter between Lightning's Trainer and the runtime. Only the adapters import Lightning.

Its modules import each other as `from lightning_yafsdp.trainer.<module> import ...`, the form that pl.py redirects.
"""
