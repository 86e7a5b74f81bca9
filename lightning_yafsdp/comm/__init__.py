"""Streams and events, collectives for each backend, and agreement between ranks."""
