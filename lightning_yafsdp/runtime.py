"""The life cycle of a run, without Lightning: set-up, collectives outside the schedule, failure and teardown.

Note [Saving after an exception]
Callbacks hear of an exception before the strategy does, maybe on one rank alone, and may then try to save. Each rank
has only its shard, so a save needs all ranks to have stopped with the same weights. Whether they have is decided once,
at the first collective that anyone asks for. If not, collectives are skipped and nothing is saved. No later error may
hide the exception that ends the run. On a GPU, a step counts as done only once the device has run it. See
Note [Aborting NCCL].
"""

import atexit
import logging
import pickle
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from lightning_yafsdp import _torch_compat
from lightning_yafsdp.checkpoint.manager import CheckpointManager, CheckpointPlugin
from lightning_yafsdp.checkpoint.module_snapshot import ModuleSnapshot, make_parameters_plain
from lightning_yafsdp.comm import network
from lightning_yafsdp.comm.context import CommContext, temporary_host_group
from lightning_yafsdp.comm.errors import SEE_DOCS
from lightning_yafsdp.comm.fault.deadline import exit_with, exiting_after
from lightning_yafsdp.comm.fault.store_barrier import store_barrier
from lightning_yafsdp.comm.host_group import HostGroup
from lightning_yafsdp.comm.negotiation import RequestKind
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.deferred_init import Materializer
from lightning_yafsdp.engine import four_bit
from lightning_yafsdp.engine.engine import Engine
from lightning_yafsdp.engine.user_collectives import AT_A_BARRIER
from lightning_yafsdp.options import Options, RunSettings
from lightning_yafsdp.patches import Patches
from lightning_yafsdp.plan import summary
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.tensor import ShardedTensor

log = logging.getLogger("lightning_yafsdp")

T = TypeVar("T")

_NOT_IN_STEP = "the ranks did not all stop at the same step, and each has only its shard"


@dataclass(slots=True, kw_only=True)
class _Failure:
    """What this rank knows of the exception that ended its run. It is kept until the next run starts."""

    progress: str | None  # How far the shards were trained, or None if that is unknown.
    is_orderly: bool  # All ranks agreed to stop, and have passed a barrier since.
    allows_collectives: bool | None  # None until it is decided. See Note [Saving after an exception].
    is_torn_down: bool = False


class Runtime:
    """Runs one module on all ranks, any number of times. An adapter, such as the Trainer's strategy, drives it."""

    _open_ended: ClassVar["Runtime | None"] = None  # See `last_until_exit`.

    def __init__(
        self,
        options: Options,
        *,
        mesh: Callable[[], Mesh],
        global_step: Callable[[], int],
        is_interrupted: Callable[[], bool],
        stock_plugin: CheckpointPlugin,
    ) -> None:
        """`is_interrupted` says whether the adapter has seen an exception that `fail` may not have been told of."""
        self.options, self._mesh, self._global_step, self._is_interrupted = options, mesh, global_step, is_interrupted
        self._stock_plugin = stock_plugin
        self.checkpoints = CheckpointManager(
            format=options.checkpoint_format,
            asynchronous=options.async_checkpoint,
            host_group=self._host_group,
            stock_plugin=stock_plugin,
        )
        self._failure: _Failure | None = None
        self._old_error: BaseException | None = None  # An interactive session or a test may have left one.
        # These belong to the run that is under way.
        self.comm: CommContext | None = None
        self.engine: Engine | None = None
        self.patches = Patches()  # the adapter's
        self._sharded_parts: ModuleSnapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as of a module that leads to its Trainer, is no part of the run."""
        callbacks = {"mesh": self._mesh, "global_step": self._global_step, "is_interrupted": self._is_interrupted}
        return {"options": self.options, "stock_plugin": self._stock_plugin, **callbacks}

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Runtime.__init__(self, **arguments)

    # Set-up

    @contextmanager
    def starting(
        self, device: torch.device, backend: str, rank: int, size: int, nodes: int, master: str
    ) -> Iterator[None]:
        """Begin a run, and forget how the last one ended. The block must call `init_process_group`."""
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f'YaFSDP does not run on {device.type}. Use accelerator="cuda" or "cpu".')
        _torch_compat.check()
        self.end_other_run()
        self._failure = None
        if nodes > 1 and "gloo" in backend:
            network.choose_gloo_interface(master)
        if nodes > 1 and rank == 0:  # It hosts the store, to which each rank and each watchdog has a connection.
            network.allow_open_files(2 * size)
        with exiting_after(self.options.timeout.total_seconds(), rank, "the default process group to form"):
            yield
        if self.comm is None:  # Otherwise a hook of a run has started this one.
            timeout, shares = self.options.timeout, self.options.transport == "auto"
            self.comm = CommContext(self._mesh(), device=device, backend=backend, timeout=timeout, share_memory=shares)

    @torch.inference_mode(False)
    def shard(
        self,
        module: nn.Module,
        settings: RunSettings,
        loaded: Collection[str],
        *,
        prepare: Callable[..., Any],
        convert: Callable[..., Any],
    ) -> Engine:
        """Shard the module, and give values to the tensors that were built empty, except those named in `loaded`.

        `prepare(module)` may replace submodules first, and `convert(module)` change dtypes. A module that this run has
        sharded already is sharded again only if its parts have changed, in a hook of a load or during training.
        """
        assert self.comm is not None
        previous, gradients = self.engine, {p: p.grad for p in module.parameters() if isinstance(p.grad, ShardedTensor)}
        self._close_if_changed(module)
        if self.engine is not None:
            return self.engine
        prepare(module)
        host_group = self.comm.host_group
        materializer = Materializer(module, seed=host_group.broadcast(torch.initial_seed()), host_group=host_group)
        convert(module)
        four_bit.quantize(module, self.comm.device)
        self.engine = Engine(module, self.options, settings, self.comm)
        materializer.materialize(module, provided=loaded)
        four_bit.share_offsets(module, host_group)
        module.to(self.comm.device)
        self._sharded_parts = ModuleSnapshot(module)
        if previous is not None:
            self.engine.continue_from(previous, gradients)
        return self.engine

    @torch.inference_mode(False)
    def _close_if_changed(self, module: nn.Module) -> None:
        if self.engine is None or self._sharded_parts is None:
            return
        changed = (int(self._sharded_parts.has_changed()),)
        if self.engine.scheduler.barrier("setting the strategy up", maxima=lambda: changed).maxima[0]:
            self.engine.comm.join(Wait.MEMORY_IDLE)  # All-gathers may still write to the buffers.
            make_parameters_plain(module)
            self._close_engine(may_unshard=False)

    def describe(self, inform: Callable[[str], None], warn: Callable[[str], None]) -> None:
        """Tell the user how the module is sharded."""
        engine = self.engine
        assert engine is not None
        recomputed = None if engine.budget else engine.num_recomputed
        inform(summary.describe(engine.plan, engine.layers, engine.comm.mesh, engine.num_kept, recomputed))
        if engine.plan.experts:
            inform(summary.describe_experts(engine.plan))
        if engine.offload is not None:
            inform(summary.describe_offload(engine.offload.option))
        for warning in summary.gathered_experts(engine.gathered_experts):
            warn(warning)
        if advice := summary.advice(engine.plan, engine.num_kept):
            warn(advice)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Put off the all-reduce between replicas. Gradients are kept as shards, so each pass is reduce-scattered."""
        if self.engine is None:
            yield
            return
        scheduler = self.engine.scheduler
        before, scheduler.all_reduce_grads = scheduler.all_reduce_grads, False
        try:
            yield
        finally:
            scheduler.all_reduce_grads = before

    # Collectives outside the schedule

    def collective(self, label: str, run: Callable[[], T], *, fallback: T, group: Any = None) -> T:
        """Serve the ranks that still need this one, then call `run`. Return `fallback` if they will not come."""
        if self.allows_collectives():
            rendezvous = self.engine.user_collectives.enclosing(label, group) if self.engine else nullcontext()
            with self._not_hiding_failure("a collective"), rendezvous:
                return run()
        return fallback

    def barrier(self, run: Callable[[], None]) -> None:
        if self.comm is None and dist.is_initialized() and self.allows_collectives():
            store_barrier("at a barrier", self.options.timeout.total_seconds())
        self.collective(AT_A_BARRIER, run, fallback=None)

    def broadcast(self, value: T, run: Callable[[Any], Any], *, is_source: bool) -> T:
        if self.engine is None or not self.allows_collectives():
            return self.collective("calling broadcast", partial(run, value), fallback=value)
        # Pickling gathers sharded tensors, which needs the other ranks, so it comes before the collective.
        own = pickle.dumps(value) if is_source else None
        pickled = self.collective("calling broadcast", partial(run, own), fallback=None)
        return value if pickled is None or is_source else pickle.loads(pickled)

    def all_reduce(self, label: str, tensor: Any, group: Any, run: Callable[[Any, Any], Any]) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        return self.collective(label, partial(run, tensor, group), fallback=tensor, group=group)

    def all_gather(self, tensor: torch.Tensor, group: Any, run: Callable[[Any, Any], torch.Tensor]) -> torch.Tensor:
        if isinstance(tensor, ShardedTensor):  # An op that autograd records gives a full tensor too.
            tensor = tensor.clone() if tensor.requires_grad and torch.is_grad_enabled() else tensor.unsharded()
        return self.collective("calling all_gather", partial(run, tensor, group), fallback=tensor[None], group=group)

    def may_save(self, path: str | Path) -> bool:
        """Return False, with a warning, if the ranks' shards may not fit together. Raise in the middle of an update."""
        if not self.allows_collectives():
            log.warning("%s is not saved: %s.", path, _NOT_IN_STEP)
            return False
        engine = self.engine if self._failure is None else None
        if engine is not None and (engine.optimizer_hooks.is_updating or engine.comm.is_mid_collective):
            raise RuntimeError(
                f"Cannot save {path} in the middle of an optimizer's update or a collective, where a signal "
                f"handler may run. Set a flag there, and save on all ranks in `on_train_batch_end`. {SEE_DOCS}"
            )
        return True

    def save(
        self, checkpoint: dict[str, Any], path: str | Path, options: Any, plugin: CheckpointPlugin | None, *, wait: bool
    ) -> None:
        """Save on all ranks. With `wait`, return only when a background save has finished too."""
        with self._not_hiding_failure(f"saving {path}"):
            self.checkpoints.save(checkpoint, path, options, plugin)
            if wait:
                self.checkpoints.wait()

    def _drain(self, label: str) -> None:
        if self.engine is not None and (self._failure is None or self._failure.is_orderly):
            self.engine.drain(RequestKind.BARRIER, label)

    @contextmanager
    def _host_group(self, is_save: bool) -> Iterator[HostGroup]:
        label = "calling save_checkpoint" if is_save else "calling load_checkpoint"
        if self.comm is not None:
            self._drain(label)
            yield self.comm.host_group
            return
        with temporary_host_group(label, self._mesh(), self.options.timeout) as host_group:
            if is_save:  # The user may have caught the run's exception on all ranks.
                progress = host_group.distinct("finished" if self._failure is None else self._failure.progress)
                if len(progress) > 1 or None in progress:
                    raise RuntimeError(f"Cannot save: {_NOT_IN_STEP}. Resume from the last checkpoint. {SEE_DOCS}")
            yield host_group

    # Failure. See Note [Saving after an exception].

    def fail(self, error: BaseException | None, *, orderly: bool = False) -> None:
        """Note the exception that ends the run, and tell the other ranks unless all have agreed to stop."""
        if self._failure is None:
            self._failure = _Failure(progress=self._progress(), is_orderly=orderly, allows_collectives=orderly or None)
        if self.comm is None or self._failure.is_orderly:
            return
        if self.engine is not None:
            self.engine.user_collectives.is_enabled = False
        if self.engine is not None and self.comm.uses_nccl:
            # Other ranks may have queued the rest of the agreed collectives, and can finish only if this one does.
            with suppress(Exception):
                self.engine.scheduler.end_pass()
        if self.checkpoints.is_busy:
            self.comm.watchdog.start_heartbeat()
        self.comm.watchdog.announce(error)
        if not self.comm.finish_or_abort():  # The device did not finish the queued steps, so their count is unreliable.
            self._failure.progress = None

    def allows_collectives(self) -> bool:
        """False if this rank has failed, and the others have not all failed at the same point."""
        if self._failure is None and self._is_interrupted():
            self.fail(sys.exception())
        if (failure := self._failure) is None or failure.is_torn_down:
            return True
        if failure.allows_collectives is None:
            failure.allows_collectives = self.comm is not None and self.comm.watchdog.all_failed_at(failure.progress)
        return failure.allows_collectives

    def abandon_saves(self) -> None:
        """After `fail`, wait for background saves only as long as all ranks are alive."""
        if self.comm is not None:
            if self.checkpoints.is_busy:
                self.comm.watchdog.start_heartbeat()
            # After Ctrl-C, Lightning ignores a second one.
            timeout = 0 if isinstance(sys.exception(), KeyboardInterrupt) else self.options.timeout.total_seconds()
            self.checkpoints.abandon(self.comm.watchdog.all_are_alive, timeout)

    def _progress(self) -> str | None:
        progress = None if self.engine is None else self.engine.state.progress
        return None if progress and progress.is_inconsistent else f"step {self._global_step()}, {progress}"

    @contextmanager
    def _not_hiding_failure(self, what: str) -> Iterator[None]:
        """If the run has failed already, log a further error instead of raising it, and start no more collectives."""
        failure = self._failure
        try:
            yield
        except Exception as error:
            if failure is None or failure.is_torn_down:
                raise
            failure.allows_collectives = failure.is_orderly = False
            log.error("After the run had stopped, %s failed too: %s", what, error)

    # Teardown

    def last_until_exit(self) -> None:
        """For an adapter that is not told when a run ends: end it when the process exits, or another run starts."""
        Runtime._open_ended, self._old_error = self, getattr(sys, "last_value", None)
        atexit.register(self._end_at_exit)

    def end_other_run(self) -> None:
        """Two runs cannot serve each other's ranks."""
        if (other := Runtime._open_ended) not in (None, self):
            other.end(None)  # type: ignore[union-attr]

    def end(self, error: BaseException | None) -> None:
        """End a run that `last_until_exit` was called for. Its module stays sharded."""
        if Runtime._open_ended is not self:
            return
        Runtime._open_ended = None
        atexit.unregister(self._end_at_exit)
        if error is not None:
            self.fail(error)
        elif self.comm is not None:  # Another rank may have hours of work of its own left, as under DDP.
            self.comm.negotiator.links.lift_timeout()
            self.comm.host_group.links.lift_timeout()
        try:
            self.stop(self.comm.host_group.barrier if self.comm else bool, may_unshard=False)
        except Exception as late:
            self.fail(late)
            self.stop(bool, may_unshard=False)
            raise

    def _end_at_exit(self) -> None:
        """Python keeps the exception that has ended the program. It ignores one from an exit handler."""
        error = getattr(sys, "last_value", None)
        try:
            self.end(None if error is self._old_error else error)
        except Exception as late:
            sys.stdout.flush()
            exit_with(str(late).removesuffix(SEE_DOCS).strip())

    def stop(self, barrier: Callable[[], object], *, may_unshard: bool = True) -> None:
        """End the run. After an exception this may be called on one rank alone, so it starts no collective then."""
        comm, failure = self.comm, self._failure
        if comm is not None and (failure is None or failure.is_orderly):
            with self._not_hiding_failure("ending the run"):
                self._drain("ending the run")
                self.checkpoints.finish()
                self.patches.close()
                self._close_engine(may_unshard=may_unshard and failure is None)
                barrier()  # A rank that closes its sockets early may discard data that others have yet to read.
        if comm is not None and failure is not None and not failure.is_orderly:  # The block above may have failed too.
            if not comm.finish_or_abort():
                failure.progress = None
            self.abandon_saves()
            self.patches.close()
            self._close_engine(may_unshard=False)
        if comm is not None:
            self.comm = None
            comm.close(failed=failure is not None and not failure.is_orderly)
        if failure is not None:
            failure.is_torn_down = True

    def _close_engine(self, *, may_unshard: bool) -> None:
        engine, self.engine, self._sharded_parts = self.engine, None, None
        if engine is not None:
            # Spawned ranks send the weights back to their parent, so there they must be full in any case.
            engine.close(unshard=may_unshard and (engine.was_built_in_full or self.options.start_method != "popen"))
