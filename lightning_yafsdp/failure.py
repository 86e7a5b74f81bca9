"""What a rank may still do once an exception has ended its run.

Note [Saving after an exception]
Callbacks hear of an exception before the strategy does, maybe on one rank alone, and may then try to save. Each rank
has only its shard, so that takes all ranks, stopped with the same weights. Whether they have is settled once, at the
first collective that anyone asks for. If not, collectives are skipped and nothing is saved. No later error may hide the
exception that ends the run. On a GPU, a step counts as done only once the device has run it: Note [Aborting NCCL].
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_yafsdp.comm.errors import SEE_DOCS
from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.team import Team
from lightning_yafsdp.comm.watch import Watch
from lightning_yafsdp.engine.updates import Updates

log = logging.getLogger("lightning_yafsdp")

NOT_IN_STEP = "the ranks did not all stop at the same step, and each has only its shard"


class Failure:
    def __init__(self, watch: Watch | None, updates: Updates | None, step: int, *, orderly: bool) -> None:
        """`orderly` if all ranks agreed to stop, and have met since."""
        self.is_orderly = orderly
        self.is_over = False  # The run is torn down.
        self._watch = watch
        self._together = True if orderly else None
        self.state: str | None = f"step {step}"
        if updates is not None:
            done = f"step {step}, update {updates.completed}, write {updates.writes}"
            self.state = None if updates.was_cut_short else done

    def wait_for_device(self, network: Network) -> None:
        """The counts in `state` are the host's. They describe the weights only if all queued work can finish."""
        if not network.finish_or_abort():
            self.state = None

    def allows_collectives(self) -> bool:
        """See Note [Saving after an exception]."""
        if self.is_over:
            return True
        if self._together is None:
            self._together = self._watch is not None and self._watch.all_failed_at(self.state)
        return self._together

    @contextmanager
    def staying_visible(self, what: str) -> Iterator[None]:
        """Log an error instead of raising it, and start no more collectives."""
        try:
            yield
        except Exception as error:
            if self.is_over:
                raise
            self._together = self.is_orderly = False
            log.error("After the run had stopped, %s failed too: %s", what, error)

    def end(self) -> None:
        self.is_over, self._watch = True, None


def check_before_saving(failure: Failure | None, team: Team) -> None:
    """After a run, for the user who catches its exception on all ranks and saves then."""
    states = set(team.all_gather("finished" if failure is None else failure.state))
    if len(states) > 1 or None in states:
        raise RuntimeError(f"Cannot save: {NOT_IN_STEP}. Resume from the last checkpoint. {SEE_DOCS}")
