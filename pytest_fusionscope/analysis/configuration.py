"""Everything that an analysis or a review needs beside its captures."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from pytest_fusionscope.analysis.recordings import Recordings
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.peaks import PEAKS_NEEDED, Peaks, load_peaks
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.benefit.models import (
    DURATIONS,
    DURATIONS_ON_A_CPU,
    RULES_VERSION,
    BenefitModel,
    models_for,
)
from pytest_fusionscope.capture.chips import chip_named
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.catalogue.extensions import Catalogue
from pytest_fusionscope.dataflow.link_source import Clues
from pytest_fusionscope.dataflow.source_trace import trace_source


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    catalogue: Catalogue
    model: BenefitModel
    # The chosen model, and the others that units show beside it.
    models: tuple[BenefitModel, ...]
    peaks: Peaks | None
    recordings: Recordings
    chip: Chip | None = None

    @staticmethod
    def of(settings: Settings, catalogue: Catalogue, rules_version: int = RULES_VERSION) -> Configuration:
        """Reads and checks the files that the settings name."""
        models = models_for(settings.model, rules_version)
        model, peaks = models[settings.model], load_peaks(settings)
        if model.from_theory and not (peaks or settings.structure_only):
            raise FusionscopeError(PEAKS_NEEDED)
        traced = [function for path in settings.source for function in trace_source(Path(path))]
        clues, chip = Clues(traced if settings.source else None), settings.chip
        return Configuration(
            settings,
            catalogue,
            model,
            tuple(models.values()),
            peaks,
            Recordings(clues, settings.dataflow),
            None if chip is None else chip_named(chip),
        )

    def for_capture(self, capture: Capture) -> Configuration:
        """A backend that never has pipe counters is priced from durations, unless the model needs none."""
        if capture.backend.has_counters or self.model.from_theory:
            return self
        model = DURATIONS_ON_A_CPU if capture.backend.is_the_host else DURATIONS
        others = (other for other in self.models if other.name != model.name)
        return replace(
            self, settings=self.settings.overridden(model=model.name), model=model, models=(*others, model)
        )
