"""A search's trials in its Optuna study, kept in step with the scores of their runs.

A trial is drawn from the scores of earlier ones. If such a score changes, as when a failed run finishes after all, the
trials that were drawn from it are not those of an unbroken search, and are drawn again. Optuna cannot change a score,
so the search then goes on in a copy of the study.
"""

import itertools
from collections.abc import Sequence
from typing import Literal

import optuna
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from expt.launch.sweep.status import say


def drawn_after(trial: FrozenTrial) -> int:
    """How many of the search's trials had a say in this one. It is 0 where drawing again would not repeat the draw."""
    return int(trial.user_attrs.get("drawn_after", 0))


def _state_for(score: float | None) -> TrialState:
    return TrialState.FAIL if score is None else TrialState.COMPLETE


class Trials:
    """The trials of the search that has one of `search_names`. The study may hold other searches' too."""

    def __init__(
        self, storage: BaseStorage, name: str, direction: Literal["minimize", "maximize"], search_names: Sequence[str]
    ) -> None:
        self._storage, self._direction, self._search_names = storage, direction, search_names
        self._name, self._copies = name, 0
        stored = optuna.get_all_study_names(storage)
        while f"{name}.{self._copies + 1}" in stored:
            self._copies += 1
        self.study = self._newest_study()

    def _newest_study(self) -> optuna.Study:
        name = f"{self._name}.{self._copies}" if self._copies else self._name
        return optuna.create_study(
            storage=self._storage, study_name=name, direction=self._direction, load_if_exists=True
        )

    def _is_own(self, trial: FrozenTrial) -> bool:
        return trial.user_attrs.get("search") in self._search_names

    def listed(self) -> list[FrozenTrial]:
        return list(filter(self._is_own, self.study.get_trials(deepcopy=False)))

    def drop_half_drawn(self) -> None:
        """End the trials that a kill left half drawn, as a sampler keeps away from those that seem to be running."""
        for trial in self.study.get_trials(states=[TrialState.RUNNING]):
            if not self._is_own(trial):
                self.study.tell(trial.number, state=TrialState.FAIL)

    def next_to_launch(self, start: int) -> list[FrozenTrial]:
        """The trials from `start` on, without those that were drawn from a score which may yet change.

        The first trial's may always: it shows whether the code or the data has.
        """
        trials = self.listed()
        doubts = (i for i in range(start, len(trials)) if i == 0 or trials[i].state != TrialState.COMPLETE)
        first_doubt = next(doubts, len(trials))
        return list(itertools.takewhile(lambda trial: drawn_after(trial) <= first_doubt, trials[start:]))

    def tell(self, start: int, scores: Sequence[float | None]) -> None:
        """Record the scores of the trials from `start` on, with None for a failure."""
        changed = {}
        for place, (trial, score) in enumerate(zip(self.listed()[start:], scores, strict=False), start):
            if trial.state == TrialState.RUNNING:
                self.study.tell(trial.number, score, _state_for(score))
            elif trial.value != score:
                changed[place] = score
        if changed:
            self._correct(changed)

    def _correct(self, scores: dict[int, float | None]) -> None:
        """Go on in a copy of the study that has these scores, and none of the trials drawn from the former ones."""
        everyone = self.study.get_trials()
        own = list(filter(self._is_own, everyone))
        for place, score in scores.items():
            own[place].state, own[place].value = _state_for(score), score
        outdated = {trial.number for trial in own if drawn_after(trial) > min(scores)}
        self._copies += 1
        self.study = self._newest_study()
        for trial in everyone:
            if trial.number not in outdated and (self._is_own(trial) or trial.state.is_finished()):
                self.study.add_trial(trial)
        if outdated:
            say(
                f"Trial #{min(scores)} has another result than before, so the {len(outdated)} trials that were drawn "
                f"from it are drawn again, in the study {self.study.study_name}. Their runs stay."
            )
