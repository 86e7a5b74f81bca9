"""What happens when a rank raises, dies or freezes.

- peer_monitor.py notices that a neighbouring rank's process has ended.
- error_store.py tells all ranks the cause, and finds out which ranks still answer.
- watchdog.py acts on both: it aborts this rank's collectives with abort.py, so that the main thread raises.
- store_barrier.py protects collectives outside a run, where there is no watchdog and no negotiation.
"""
