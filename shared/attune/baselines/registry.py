"""The methods that `attune compare` runs."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from attune.baselines import attune_variants
from attune.baselines.adabn import fit_adabn
from attune.baselines.adda import fit_adda
from attune.baselines.classical import fit_regional_svm, fit_voxel_logistic
from attune.baselines.combat import fit_combat
from attune.baselines.context import BaselineContext
from attune.baselines.dann import fit_dann
from attune.baselines.fusion import fit_fusion
from attune.baselines.irm import fit_irm
from attune.baselines.mixup import train_with_mixup
from attune.baselines.ridge import fit_combat_ridge, fit_ridge, fit_unadapted_ridge
from attune.baselines.rsc import train_with_rsc
from attune.baselines.tar_only import fit_tar_only
from attune.baselines.tent import fit_tent
from attune.imaging.dataset.records import PreparedCohort
from attune.workflows.cross_validation import Predictor

_RIDGE_STRENGTHS = (0.3, 0.03, 3)


class DataRequirement(StrEnum):
    """The site data that a method uses. The values are shown in the `needs` column."""

    NOTHING = "source only"
    SCANS = "site scans"
    POOLED = "pooled images"
    LABELS = "site diagnoses"


@dataclass(frozen=True)
class Baseline:
    name: str
    needs: DataRequirement
    fit: Callable[[BaselineContext, PreparedCohort, float], Predictor]
    # Candidate values of the method's one hyperparameter. The first is the default.
    candidates: tuple[float, ...] = (0,)


BASELINES = (
    Baseline("SrcOnly", DataRequirement.NOTHING, attune_variants.fit_src_only),
    Baseline("JointSup", DataRequirement.NOTHING, attune_variants.fit_joint_sup),
    Baseline("Logistic", DataRequirement.NOTHING, fit_voxel_logistic, (1e-2, 1e-4, 1)),
    Baseline("SVM", DataRequirement.NOTHING, fit_regional_svm, (10, 1, 100)),
    Baseline("IRM", DataRequirement.NOTHING, fit_irm, (1, 0.1, 10)),
    Baseline("Fusion", DataRequirement.NOTHING, fit_fusion, (1e-4, 3e-4, 1e-3)),
    Baseline(
        "Mixup", DataRequirement.NOTHING, lambda context, site, _: context.train_classifier(train_with_mixup)
    ),
    Baseline(
        "RSC", DataRequirement.NOTHING, lambda context, site, _: context.train_classifier(train_with_rsc)
    ),
    Baseline("Ridge", DataRequirement.SCANS, fit_ridge, _RIDGE_STRENGTHS),
    Baseline("ComBatRidge", DataRequirement.SCANS, fit_combat_ridge, _RIDGE_STRENGTHS),
    Baseline("AdaBN", DataRequirement.SCANS, fit_adabn, (0.6, 0.8, 0.4)),
    Baseline("TENT", DataRequirement.SCANS, fit_tent, (1e-3, 1e-2, 1e-1)),
    Baseline("ComBat", DataRequirement.SCANS, fit_combat, (1, 0.5, 0)),
    Baseline("TarAdapt", DataRequirement.SCANS, attune_variants.fit_tar_adapt, (3e-5, 3e-4, 3e-3)),
    Baseline("SrcReg", DataRequirement.SCANS, attune_variants.fit_src_reg, (3e-5, 3e-4, 3e-3)),
    Baseline("DANN", DataRequirement.POOLED, fit_dann, (0.3, 0.03, 3)),
    Baseline("ADDA", DataRequirement.POOLED, fit_adda, (3e-5, 1e-4, 3e-4)),
    Baseline("Attune", DataRequirement.SCANS, attune_variants.fit_default),
    Baseline("TarOnly", DataRequirement.LABELS, fit_tar_only),
)
# A threshold has no counterpart in regression, so Ridge is not adapted there.
REGRESSION_BASELINES = (
    Baseline("Ridge", DataRequirement.NOTHING, fit_unadapted_ridge, _RIDGE_STRENGTHS),
    *(
        baseline
        for baseline in BASELINES
        if baseline.name in ("SrcOnly", "JointSup", "ComBatRidge", "TarAdapt", "SrcReg", "Attune")
    ),
)
