"""Module hooks, buffers, the schedule and gradients. Private: only the strategy and the commands use it."""
