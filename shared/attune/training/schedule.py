"""Training length, batch size and learning rate schedule."""

import math
from dataclasses import dataclass

_WARMUP_FRACTION = 0.05


@dataclass(frozen=True)
class Schedule:
    """The hyperparameters of one training run.

    Attributes:
        learning_rate: The peak learning rate.
        micro_batch_size: Maximum number of samples in one forward pass. Gradients accumulate over a batch.
        min_steps: A small dataset gets more than `epochs` epochs, until it has had this many steps.
        seed: Seed of the batch order, dropout and augmentation.
    """

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.0
    micro_batch_size: int | None = None
    min_steps: int = 0
    seed: int = 0

    def count_steps_per_epoch(self, sample_count: int) -> int:
        """Return the number of batches. Their sizes differ by at most 1, so none is too small for BatchNorm."""
        return max(1, round(sample_count / self.batch_size))

    def count_epochs(self, sample_count: int) -> int:
        return max(self.epochs, math.ceil(self.min_steps / self.count_steps_per_epoch(sample_count)))

    def get_learning_rate(self, step: int, step_count: int) -> float:
        """Return the rate at `step`: a linear warmup, then a cosine decay to zero."""
        warmup_factor = min(1.0, (step + 1) / (_WARMUP_FRACTION * step_count))
        return self.learning_rate * warmup_factor * (1 + math.cos(math.pi * step / step_count)) / 2
