"""The record of every choice that depends on the network."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from attune.models.attention import AttentionHead
from attune.models.encoder import Encoder
from attune.models.heads import HeadFactory
from attune.schema.recipe import Recipe
from attune.training.augmentation import Augmentation
from attune.training.schedule import Schedule

# Lteif et al. weight the L2 norm over 22 × 27 × 22 cells by 5e-5. The prior loss here is a root mean square.
_PUBLISHED_PRIOR_WEIGHT = 5e-5 * (22 * 27 * 22) ** 0.5


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A network architecture with its default preprocessing and training.

    Attributes:
        name: The value of `--preset`, which is stored in each model's manifest.
        build_encoder: Builds the encoder for a recipe's grid.
        build_head: Builds the diagnosis head of a network without attention, and by default the auxiliary head.
        recipe: The default preprocessing recipe.
        schedule: The default schedule of source training.
        build_attention_head: Builds the diagnosis head of a network with attention.
        build_auxiliary_head: Builds the auxiliary head, if it differs from `build_head`.
        augmentation: The random transform of labeled training batches.
        use_attention: Whether a network without priors has attention by default.
        use_priors_if_focal: Whether training by default adds class priors when the disease is focal.
        prior_weight: The default weight λ of the prior loss.
        label_smoothing: Label smoothing of the diagnosis loss.
        auxiliary_weight: The weight of the auxiliary loss in source training.
        finetune_learning_rate: The default learning rate for weights that are already trained.
        refit_epochs: The number of epochs over the embedded source when the diagnosis head is refitted.
        trainer: The name of the algorithm of source training.
        modulate_inputs: Whether each input volume is multiplied by its head size before registration.
        default_method: The name of the default adaptation method.
        load_pretrained_weights: Initializes an encoder from a file, if the preset supports that.
    """

    name: str
    build_encoder: Callable[[Recipe], Encoder]
    build_head: HeadFactory
    recipe: Recipe
    schedule: Schedule
    build_attention_head: Callable[[torch.Size, int], AttentionHead] = AttentionHead
    build_auxiliary_head: HeadFactory | None = None
    augmentation: Augmentation | None = None
    use_attention: bool = False
    use_priors_if_focal: bool = False
    prior_weight: float = _PUBLISHED_PRIOR_WEIGHT
    label_smoothing: float = 0.0
    auxiliary_weight: float = 1.0
    finetune_learning_rate: float = 1e-4
    refit_epochs: int = 4
    trainer: str = "gradient"
    modulate_inputs: bool = False
    default_method: str = "scanner_correction"
    load_pretrained_weights: Callable[[Encoder, Path], None] | None = None
