"""Streams and events, collectives for each backend, and negotiation between ranks."""
