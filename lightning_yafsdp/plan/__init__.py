"""Which parameters travel together, where they lie and in which order they move: plain data, no process group."""
