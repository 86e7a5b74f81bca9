"""A callback that measures how well communication overlaps with computation."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_yafsdp.comm.streams import Interval, Streams
from lightning_yafsdp.trainer.strategy import YaFSDPStrategy, runtime_of

# The first steps learn the order of the layers, and allocate the optimizer's state.
_WARM_UP = 3
_COLOURS = {
    "compute": "#4c78a8",
    "waiting": "#e45756",
    "all-gather": "#54a24b",
    "reduce-scatter": "#f2a93b",
    "all-reduce": "#b279a2",
}


class CommunicationMonitor(Callback):
    """Logs `communication_wait`, the share of a training batch in which computation waited for a collective.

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
        self._batches += 1

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._recording is None:
            return
        (length, intervals), self._recording = self._recording.stop_recording(), None
        pl_module.log("communication_wait", _waited(intervals) / length)
        is_steady = self._batches > _WARM_UP or trainer.is_last_batch
        if self._picture is not None and trainer.is_global_zero and is_steady and not self._drawn:
            _draw(length, intervals, Path(self._picture))
            self._drawn = True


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
