"""A study over a few continuous settings, which is what Optuna's sampler is good at."""

from collections.abc import Callable

from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import FrozenTrial

from pipeline.allocate.journals import Journal
from pipeline.allocate.study import WAVE, Outcome, Parameters, run_study
from pipeline.models.divergence import Divergence

_RANGES = {"damping": (0.02, 2.0, True), "mix": (0.1, 0.9, False)}


def best_settings(
    given: Parameters,
    measure: Callable[[Parameters], Divergence],
    trials: int,
    seed: int,
    journal: Journal,
) -> Parameters:
    """`given`, unless a trial beats it by two standard errors. A wave with none is the last."""
    space: dict[str, BaseDistribution] = {name: FloatDistribution(*_RANGES[name]) for name in given}
    usual, best = measure(given), given

    def evaluate(slot: int, point: Parameters, earlier: list[FrozenTrial]) -> Outcome:
        gaps = measure(point).kl - usual.kl
        return Outcome([float(gaps.mean())], {"stderr": usual.standard_error(gaps)})

    for count in (*range(WAVE, trials, WAVE), trials):
        done = run_study(journal, 1, space, [], count, seed, evaluate)
        winners = [trial for trial in done if trial.values[0] < -2 * trial.user_attrs["stderr"]]
        if not winners or (leader := min(winners, key=lambda t: t.values[0]).params) == best:
            break
        best = leader
    return best
