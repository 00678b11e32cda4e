"""An Optuna study that survives kills and that several processes can fill together.

A study is a fixed number of slots. A process claims a free slot with a file lock, and adds the
trial to the journal only when it has finished. A killed process therefore leaves no trial behind,
and its slot is free again at once.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from pipeline.allocate.journals import Journal
from pipeline.support.console import progress

Parameters = dict[str, float]

VERSION = 1
WAVE = 5  # slots whose points are proposed together, so that work for them can be shared
_LESS = optuna.study.StudyDirection.MINIMIZE


@dataclass(frozen=True)
class Outcome:
    values: Sequence[float]
    attributes: dict[str, Any] = field(default_factory=dict)
    pruned: bool = False  # then `values` are estimates from part of the data


def run_study(
    journal: Journal,
    goals: int,
    space: dict[str, BaseDistribution],
    given: Sequence[Parameters],
    count: int,
    seed: int,
    evaluate: Callable[[int, Parameters, list[FrozenTrial]], Outcome],
    prepare: Callable[[dict[int, Parameters]], None] | None = None,
) -> list[FrozenTrial]:
    """Trials for slots 0 to `count`: first the `given` points, then the sampler's.

    `evaluate` gets the slot, its parameters, and the finished trials of earlier slots. It returns
    `goals` values, each to be minimized. `prepare` first gets the open slots of each wave.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    path = journal.path
    with journal.guarded():
        storage = journal.storage()
        study = optuna.create_study(
            storage=storage, study_name=path.stem, directions=[_LESS] * goals, load_if_exists=True
        )
        if not study.user_attrs:
            study.set_user_attr("version", VERSION)

    def finished(below: int) -> dict[int, FrozenTrial]:
        with journal.guarded():
            slots = {trial.user_attrs["slot"]: trial for trial in study.get_trials(deepcopy=False)}
        return {slot: slots[slot] for slot in sorted(slots) if slot < below}

    def fill(slot: int, parameters: Parameters) -> None:
        earlier = finished(slot + 1)
        if slot in earlier:
            return
        outcome = evaluate(slot, parameters, list(earlier.values()))
        trial = optuna.trial.create_trial(
            state=TrialState.PRUNED if outcome.pruned else TrialState.COMPLETE,
            values=list(outcome.values),
            intermediate_values={0: outcome.values[0]} if outcome.pruned else {},
            params=parameters,
            distributions={name: space[name] for name in parameters},
            user_attrs={"slot": slot, **outcome.attributes},
        )
        with journal.guarded():
            study.add_trial(trial)

    for start in range(0, count, WAVE):
        history, done = list(finished(start).values()), finished(count)
        points = {
            slot: given[slot] if slot < len(given) else _propose(goals, space, history, seed + slot)
            for slot in range(start, min(start + WAVE, count))
            if slot not in done
        }
        if points and prepare:
            prepare(points)
        for timeout in (0, -1):  # first take the slots that nobody holds, then wait for the rest
            for slot in progress(points, "search, trials"):
                with contextlib.suppress(Timeout), FileLock(f"{path}.{slot}.lock", timeout=timeout):
                    fill(slot, points[slot])
    return list(finished(count).values())


def _propose(
    goals: int,
    space: dict[str, BaseDistribution],
    history: list[FrozenTrial],
    seed: int,
) -> Parameters:
    """Seeded by the slot, so that a resumed study proposes what an unbroken one would."""
    sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=2, multivariate=True)
    scratch = optuna.create_study(directions=[_LESS] * goals, sampler=sampler)
    scratch.add_trials(trial for trial in history if trial.params)
    return scratch.ask(space).params
