"""A callback that measures how well communication overlaps with computation."""

import logging
import socket
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_yafsdp.comm.streams import Interval, Streams
from lightning_yafsdp.trainer.strategy import YaFSDPStrategy, runtime_of

log = logging.getLogger("lightning_yafsdp")

# A rank is named if it is busy for longer than the median rank, by both margins, in this many measurements in a row.
_SLOW_FACTOR, _SLOW_SECONDS, _SLOW_BATCHES = 1.1, 0.01, 5
# The first steps learn the order of the layers, and allocate the optimizer's state.
_WARM_UP = 3
_COLOURS = {
    "compute": "#4c78a8",
    "waiting": "#e45756",
    "all-gather": "#54a24b",
    "reduce-scatter": "#f2a93b",
    "all-to-all": "#eeca3b",
    "all-reduce": "#b279a2",
    "copy-in": "#72b7b2",
    "copy-out": "#9d755d",
}


class CommunicationMonitor(Callback):
    """Logs `communication_wait`, the share of a training batch in which computation waited for a collective.

    It also warns of a rank that is steadily slower than the others, which all wait for it.

    Args:
        every_n_batches: How often to measure. On a GPU, each measurement waits for the device once.
        picture: Where rank 0 saves a picture of one batch's two streams, such as ``"streams.png"``. Needs matplotlib.
    """

    def __init__(self, *, every_n_batches: int = 1, picture: str | None = None) -> None:
        if type(every_n_batches) is not int or every_n_batches < 1:
            raise ValueError(f"every_n_batches={every_n_batches!r} is not allowed. Use a whole number from 1 up.")
        if picture is not None and find_spec("matplotlib") is None:
            raise ValueError("picture needs matplotlib. Run `pip install matplotlib`, or leave it unset.")
        self._every, self._picture = every_n_batches, picture
        self._batches = 0
        self._drawn = False
        self._recording: Streams | None = None
        self._ended_at = self._between_batches = 0.0
        self._slow_batches: Counter[int] = Counter()  # by rank
        self._named: set[int] = set()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer.strategy, YaFSDPStrategy):
            raise ValueError('CommunicationMonitor needs Trainer(strategy="yafsdp").')
        self._batches, self._recording = 0, None

    @override
    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._batches % self._every == 0:
            comm = runtime_of(cast(YaFSDPStrategy, trainer.strategy)).comm
            assert comm is not None
            self._recording = comm.streams
            self._recording.start_recording()
            self._between_batches = time.perf_counter() - self._ended_at  # It includes the wait for the loader.
        self._batches += 1

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        engine = runtime_of(cast(YaFSDPStrategy, trainer.strategy)).engine
        assert engine is not None
        if trainer.is_global_zero and engine.scheduler.all_timings:
            self._name_slow_ranks(engine.scheduler.all_timings)
        if self._recording is not None:
            recording, self._recording = self._recording, None
            busy = self._report(trainer, pl_module, *recording.stop_recording())
            if self._batches > _WARM_UP:  # This needs no collective, so the callback may be on some ranks only.
                engine.scheduler.own_timings[trainer.global_rank] = busy + self._between_batches, socket.gethostname()
        self._ended_at = time.perf_counter()

    def _name_slow_ranks(self, busy: dict[int, tuple[float, str]]) -> None:
        """`busy` has each rank's seconds outside of any wait in one batch, and its host."""
        usual = statistics.median_low(seconds for seconds, _ in busy.values())
        limit = max(_SLOW_FACTOR * usual, usual + _SLOW_SECONDS)
        self._slow_batches = Counter({r: self._slow_batches[r] + 1 for r, (own, _) in busy.items() if own > limit})
        for rank in sorted(self._slow_batches.keys() - self._named):
            if self._slow_batches[rank] == _SLOW_BATCHES:
                self._named.add(rank)
                seconds, host = busy[rank]
                log.warning(
                    f"YaFSDP: rank {rank}, on {host}, is steadily slower than the others, which wait for it. It is "
                    f"busy for {seconds:.3f} s per batch, and the median rank for {usual:.3f} s. Check its device's "
                    "clock and temperature, its data loader, and hooks that only it runs."
                )

    def _report(self, trainer: Trainer, module: LightningModule, length: float, recorded: list[Interval]) -> float:
        """Log and draw one batch. Return the seconds in which this rank was not waiting."""
        intervals = [interval for interval in recorded if interval.kind != "negotiation"]
        module.log("communication_wait", _waited(intervals) / length)
        is_steady = self._batches > _WARM_UP or trainer.is_last_batch
        if self._picture is not None and trainer.is_global_zero and is_steady and not self._drawn:
            _draw(length, intervals, Path(self._picture))
            self._drawn = True
        return length - _waited(recorded)


def _waited(intervals: Sequence[Interval]) -> float:
    return sum(interval.end - interval.start for interval in intervals if interval.is_wait)


def _draw(length: float, intervals: Sequence[Interval], path: Path) -> None:
    from matplotlib.figure import Figure

    bars: dict[str, list[tuple[float, float]]] = defaultdict(list)
    bars["compute"].append((0, 1000 * length))
    for interval in intervals:
        bar = 1000 * interval.start, 1000 * (interval.end - interval.start)
        bars["waiting" if interval.is_wait else interval.kind].append(bar)
    figure = Figure(figsize=(10, 2.2), layout="constrained")
    axes = figure.subplots()
    for kind in filter(bars.get, _COLOURS):
        lane = 1 if kind in ("compute", "waiting") else 0
        outline = {"edgecolor": "white", "linewidth": 0.5} if lane == 0 else {"linewidth": 0}
        axes.broken_barh(bars[kind], (lane - 0.35, 0.7), facecolor=_COLOURS[kind], label=kind, **outline)  # type: ignore[arg-type]
    axes.set_yticks([1, 0], ["compute stream", "communication stream"])
    axes.set(xlim=(0, 1000 * length), xlabel="ms")
    axes.set_title(f"One training batch on rank 0: {_waited(intervals) / length:.0%} spent waiting", loc="left")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
