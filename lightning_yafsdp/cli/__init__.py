"""The `yafsdp` command."""
