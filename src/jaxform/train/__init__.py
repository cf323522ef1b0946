"""A mixed-precision training step, on one device or many. It needs the `train` extra."""

from .batches import global_batch
from .checkpoints import restore
from .state import Metrics, TrainState
from .step import TrainStep

__all__ = ["Metrics", "TrainState", "TrainStep", "global_batch", "restore"]
