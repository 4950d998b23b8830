"""`fbs` with one of its parts taken out, for the sweep `ablation`."""

from collections.abc import Sequence

import numpy as np

from fedveil_core.arrays import Floats
from fedveil_server.cohort import Cohort
from fedveil_server.rules.shields import Flags, Shields


class NoClip(Shields):
    def clip(self, cohort: Cohort, lone: Flags) -> tuple[Floats, Flags]:
        return np.ones(len(cohort)), np.zeros(len(cohort), bool)


class NoLoneHolders(Shields):
    def lone_holders(self, cohort: Cohort, correction: Floats) -> Flags:
        return np.zeros(len(cohort), bool)


class NoReputation(Shields):
    def reputation(self, cohort: Cohort, *_: object) -> Floats:
        return np.ones(len(cohort))


class NoAgreement(Shields):
    def agreement(self, cohort: Cohort) -> Floats:
        return np.zeros(len(cohort))


class NoAdvance(Shields):
    def advance(self, cohort: Cohort) -> Floats:
        return np.zeros(len(cohort))


class NoMedianTrust(Shields):
    def trust(self, names: Sequence[str], standing: Floats) -> Floats:
        return np.maximum(standing, 0)


class NoLineSearch(Shields):
    def step_size(self, cohort: Cohort, aggregate: Floats) -> float:
        return 1.0


class NoPlausibility(Shields):
    def plausibility(self, names: Sequence[str], progress: Floats, gated: Flags) -> Floats:
        return np.ones(len(names))


class NoDoubt(Shields):
    def doubt(self, gain: Floats, spread: Floats) -> Floats:
        return np.zeros(len(gain))
