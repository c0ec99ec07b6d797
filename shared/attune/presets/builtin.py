"""The built-in presets. `attune.schema.preset_name` repeats their names for `--help`."""

from attune.models.attention import PositionalAttentionHead
from attune.models.backbones.compact import CompactEncoder
from attune.models.backbones.genesis_weights import load_genesis_weights
from attune.models.backbones.morphometry import MorphometryEncoder
from attune.models.backbones.paper import PaperEncoder
from attune.models.backbones.unet import UNetEncoder
from attune.models.heads import LinearHead, build_dense_head, build_pooled_head
from attune.presets.preset import Preset
from attune.schema.recipe import Recipe
from attune.training.augmentation import apply_contrast_bias_crop, apply_random_blur
from attune.training.schedule import Schedule

BUILTIN_PRESETS = (
    Preset(
        name="morphometry",
        build_encoder=MorphometryEncoder,
        build_head=LinearHead,
        recipe=Recipe(voxel_size=4),
        # Only fine-tuning and the published method use a schedule.
        schedule=Schedule(epochs=20, batch_size=16, learning_rate=1e-3),
        finetune_learning_rate=3e-5,
        trainer="ridge",
        modulate_inputs=True,
        default_method="morphometry",
    ),
    Preset(
        name="compact",
        build_encoder=CompactEncoder,
        build_head=LinearHead,
        build_attention_head=PositionalAttentionHead,
        recipe=Recipe(voxel_size=4),
        schedule=Schedule(epochs=20, batch_size=16, learning_rate=1e-3, weight_decay=1e-3, min_steps=600),
        use_priors_if_focal=True,
        prior_weight=30.0,
        # Every scan keeps a nonzero gradient, which improves a linear head on small cohorts.
        label_smoothing=0.2,
        # At the published weight of 1, the auxiliary loss dominates the diagnosis loss in a small encoder.
        auxiliary_weight=0.03,
        finetune_learning_rate=3e-5,
        # Adaptation changes this encoder's features very little.
        refit_epochs=1,
    ),
    Preset(
        name="paper",
        build_encoder=PaperEncoder,
        build_head=build_dense_head,
        recipe=Recipe(voxel_size=1),
        schedule=Schedule(epochs=60, batch_size=6, learning_rate=1e-4, weight_decay=1e-5),
        augmentation=apply_random_blur,
    ),
    Preset(
        name="unet",
        build_encoder=UNetEncoder,
        build_head=build_pooled_head,
        recipe=Recipe(grid="mni152", voxel_size=1, normalisation="minmax"),
        schedule=Schedule(
            epochs=60, batch_size=16, micro_batch_size=2, learning_rate=1e-4, weight_decay=1e-5
        ),
        augmentation=apply_contrast_bias_crop,
        use_attention=True,
        load_pretrained_weights=load_genesis_weights,
    ),
)
