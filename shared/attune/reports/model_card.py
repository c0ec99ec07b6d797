"""The model card: what a model predicts, for whom, how well, and what its file reveals. It imports no torch."""

import math
import textwrap
from statistics import NormalDist

from attune.bundle.serialization import Bundle
from attune.metrics.estimate import CONFIDENCE_LEVEL, Estimate
from attune.schema.manifest import LineageEntry, Manifest, Population
from attune.schema.record import Record
from attune.schema.results import Acceptance, ScannerFit
from attune.utils.text import escape_control_characters, format_count

_Z = NormalDist().inv_cdf((1 + CONFIDENCE_LEVEL) / 2)
# The standard deviation of the absolute value of a centered Gaussian, relative to its mean.
_ABSOLUTE_ERROR_VARIATION = math.sqrt(math.pi / 2 - 1)
# Class fractions are rounded to 0.1, so a rare class is stored as 0.
_MIN_CLASS_FRACTION = 0.025
_INTENDED_USE = "Research use only. The model is not a medical device, and must not guide a patient's care."
_TEXT_WIDTH = 100


class ModelCard(Record):
    """Facts about a model, and a sentence for each topic.

    Attributes:
        model: The model's id.
        simulated: Whether the training cohort was simulated. None if the model does not record it.
        metric: The key of `accuracy` in the manifest's metrics.
        accuracy: That metric on held-out participants of the training cohort.
        membership_auc: How well the model's outputs identify its training participants, if that was measured.
    """

    model: str
    simulated: bool | None
    metric: str
    accuracy: Estimate | None
    membership_auc: float | None
    task_text: str
    population_text: str
    accuracy_text: str
    scanner_text: str
    privacy_text: str

    @property
    def rows(self) -> list[tuple[str, str]]:
        """The heading and the text of each topic."""
        origin = {
            True: "Yes. The model's results say nothing about a real patient.",
            False: "No.",
            None: "Not recorded.",
        }
        return [
            ("Model", self.model),
            ("Task", self.task_text),
            ("Training population", self.population_text),
            ("Simulated", origin[self.simulated]),
            ("Measured accuracy", self.accuracy_text),
            ("Scanners", self.scanner_text),
            ("What the model reveals", self.privacy_text),
            ("Intended use", _INTENDED_USE),
        ]


def _get_origin(manifest: Manifest) -> LineageEntry:
    return manifest.lineage[0] if manifest.lineage else LineageEntry(step="train", settings={})


def _describe_task(manifest: Manifest) -> str:
    if manifest.target:
        task = f"Estimates {manifest.target.name} from a T1-weighted brain scan."
    else:
        control_class = manifest.get_control_class()
        names = [name + " (control)" * (name == control_class) for name in manifest.classes]
        task = f"Classifies a T1-weighted brain scan as {', '.join(names[:-1])} or {names[-1]}."
    package = manifest.architecture.package
    origin = (
        f", from the package {package}" * bool(package)
        + ", with imported weights" * _get_origin(manifest).imported
    )
    return f"{task} Preset {manifest.architecture.preset} at {manifest.recipe.voxel_size:g} mm{origin}."


def _describe_population(manifest: Manifest) -> str:
    entry = _get_origin(manifest)
    if not (population := entry.population):
        count = entry.participants
        return (
            f"{format_count(count, 'participant')}; nothing else is recorded." if count else "Not recorded."
        )
    parts = [format_count(population.participants, "participant")]
    if population.age_range:
        parts.append("most aged {:g} to {:g}".format(*population.age_range))
    if population.female_fraction is not None:
        parts.append(f"about {population.female_fraction:.0%} female")
    parts += [
        f"{f'about {fraction:.0%}' if fraction else 'at most 5%'} {name}"
        for name, fraction in zip(manifest.classes, population.class_fractions, strict=False)
    ]
    if manifest.target:
        parts.append(f"{manifest.target.name} of {manifest.target.mean:g} ± {manifest.target.scale:g} (SD)")
    scope = " This is the cohort given at import, which may differ from the weights' own." * entry.imported
    return f"{', '.join(parts)}.{scope}"


def _count_held_out_participants(manifest: Manifest) -> float:
    entry, share = _get_origin(manifest), manifest.split.share
    scan_count = manifest.metrics.get("validation_scans", (entry.scans or 0) * share / (1 - share))
    return max(1, scan_count * (entry.participants or 1) / (entry.scans or 1))


def _estimate_accuracy(manifest: Manifest, population: Population | None) -> Estimate | None:
    """Return the main metric with a Wilson interval, or a normal interval for a mean absolute error."""
    value = manifest.metrics.get(manifest.main_metric)
    if value is None or value < 0 or (value > 1 and not manifest.target):
        return None
    count = _count_held_out_participants(manifest)
    if manifest.target:
        margin = _Z * _ABSOLUTE_ERROR_VARIATION * value / math.sqrt(count)
        return Estimate(value=value, low=max(0, value - margin), high=value + margin)
    if population and (fractions := population.class_fractions):
        # The mean of the classes' recalls is as precise as the harmonic mean of their sizes allows.
        count *= min(1, len(fractions) ** 2 / sum(1 / max(f, _MIN_CLASS_FRACTION) for f in fractions))
    center = (value * count + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(value * (1 - value) * count + _Z**2 / 4) / (count + _Z**2)
    return Estimate(value=value, low=min(value, center - margin), high=max(value, center + margin))


def _describe_accuracy(manifest: Manifest, accuracy: Estimate | None) -> str:
    if accuracy is None:
        return "Not measured."
    name, spec = ("Mean absolute error", ".3g") if manifest.target else ("Balanced accuracy", ".0%")
    unit = " years" if manifest.target and manifest.target.name == "age" else ""
    participants = format_count(round(_count_held_out_participants(manifest)), "held-out participant")
    return (
        f"{name} {accuracy.value:{spec}}{unit} ({CONFIDENCE_LEVEL:.0%} interval {accuracy.low:{spec}} to "
        f"{accuracy.high:{spec}}) on {participants} of the training cohort."
        + " The imported weights may have been trained on them." * _get_origin(manifest).imported
        + " That is no better than chance." * (not manifest.learned)
    )


def _describe_acceptance(acceptance: Acceptance) -> str:
    outcome = "accepted" if acceptance.accepted else "not accepted"
    if not (estimate := acceptance.estimated_accuracy):
        return outcome
    return (
        f"{outcome}, balanced accuracy estimated without labels at {estimate.low:.0%} to {estimate.high:.0%}"
    )


def _describe_scanner(fit: ScannerFit) -> str:
    name = f"scanner {fit.name!r}"
    return f"{name} ({format_count(fit.participants, 'participant')}, {_describe_acceptance(fit.acceptance)})"


def _describe_scanners(manifest: Manifest, population: Population | None) -> str:
    count = population and population.scanner_count
    source = f"Trained on {format_count(count, 'scanner') if count else 'an unrecorded number of scanners'}."
    if manifest.scanners:
        return f"{source} Adapted to {'; '.join(map(_describe_scanner, manifest.scanners))}."
    if any(entry.step == "adapt" for entry in manifest.lineage):
        outcome = f" ({_describe_acceptance(manifest.acceptance)})" if manifest.acceptance else ""
        return f"{source} Adapted to one site{outcome}."
    return f"{source} Not adapted: expect a lower accuracy on any other scanner."


def _describe_privacy(model: Bundle) -> str:
    manifest, auc = model.manifest, model.manifest.metrics.get("membership_auc")
    sentences = [
        "The weights have no privacy bound: assume that a holder of this file and of a person's scan can tell "
        "whether that person was in the training cohort.",
        "How well the outputs alone tell was not measured."
        if auc is None
        else f"The outputs alone tell with an AUC of {auc:.2f}, where 0.5 is chance.",
    ]
    if "reference.mean" in model.tensors:
        sentences.append("The file also holds the cohort's mean images, which reveal the same.")
    if manifest.scanners or manifest.acceptance:
        sentences.append("The file has exact statistics of the site's scans, so keep it at the site.")
    return " ".join(sentences)


def build_model_card(model: Bundle) -> ModelCard:
    """Describe a model of any version."""
    manifest, population = model.manifest, _get_origin(model.manifest).population
    accuracy = _estimate_accuracy(manifest, population)
    return ModelCard(
        model=model.id,
        simulated=population.simulated if population else None,
        metric=manifest.main_metric,
        accuracy=accuracy,
        membership_auc=manifest.metrics.get("membership_auc"),
        task_text=_describe_task(manifest),
        population_text=_describe_population(manifest),
        accuracy_text=_describe_accuracy(manifest, accuracy),
        scanner_text=_describe_scanners(manifest, population),
        privacy_text=_describe_privacy(model),
    )


def format_model_card(card: ModelCard) -> str:
    """Return the card as two columns of text for a terminal."""
    indent = max(len(heading) for heading, _ in card.rows) + 2
    return "\n".join(
        textwrap.fill(
            escape_control_characters(text),
            _TEXT_WIDTH,
            initial_indent=heading.ljust(indent),
            subsequent_indent=" " * indent,
        )
        for heading, text in card.rows
    )
