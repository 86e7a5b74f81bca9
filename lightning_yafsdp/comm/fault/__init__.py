"""What happens when a rank raises, dies or freezes.

- A rank notices that another is lost when its link to that rank breaks. See Note [Links].
- error_store.py tells all ranks the cause, and finds out which ranks still answer.
- watchdog.py acts on both: it aborts this rank's collectives with abort.py, so that the main thread raises.
- store_barrier.py protects collectives outside a run, where there is no watchdog and no negotiation.
- deadline.py limits the waits for the rendezvous store, before and after a run.
"""
