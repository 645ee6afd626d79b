"""The race of horizons: learners with different ``gamma`` and ``n_steps`` learn from the same steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch as th

from sb3_axiom.learner.contest import Contest, Player, lead_of

#: ``gamma`` and ``n_steps``.
Horizon = tuple[float, int]


class Entry(NamedTuple):
    """What sets a learner apart."""

    gamma: float
    n_steps: int
    #: Whether it imitates the demonstrations, if there are any.
    imitates: bool = True

    def __str__(self) -> str:
        return f"gamma={self.gamma:g}, n_steps={self.n_steps}" + ", no imitation" * (not self.imitates)


# Shares of the run: the challengers are copied from the learner; only the best of them stays in; the race ends.
START, HEAT, FINAL = 0.1, 0.5, 0.8
#: The scores that count are those of the last so much of the run. They are looked at so many times in it.
WINDOW, N_REVIEWS = 0.2, 20
#: Each env has at least so many turns.
N_TURNS = 40
#: A lead of so many standard errors, over so many turns each, is beyond doubt.
CLEAR, ENOUGH = 3.0, 5
#: The lead that it takes to beat an entry that is earlier in the list, and to do so with a shorter horizon or with no
#: imitation. Those two give something up, and should not win by luck.
HANDICAP, HIGH_HANDICAP = 0.5, 1.5
#: The share of the leader's updates that each of the others makes, and how many of them it makes at once.
PACE, BURST = 0.65, 40


class Race(Contest):
    """The first entry has the longest horizon. It stays in until the final, since a long horizon learns late.

    :param start: The run's first step.
    :param end: Its last.
    """

    def __init__(self, start: int, end: int, entries: Sequence[Entry]) -> None:
        super().__init__(start, end)
        #: By rank.
        self.entries = list(entries)
        #: The updates and the moves of their targets that the others have yet to make, and the updates that they have made.
        self.owed, self.moves, self.n_updates = 0.0, 0, 0
        self.next_review, self.has_begun = START, False

    @classmethod
    def from_state(cls, state: dict[str, Any], device: th.device) -> Any:
        return super().from_state(state | {"entries": [Entry(*x) for x in state["entries"]]}, device)

    def _longest_turn(self, n_envs: int) -> int:
        return max((self.end - self.start) // n_envs // N_TURNS, 1)

    def entry(self, player: Player | None = None) -> Entry:
        """By default, the leader's."""
        return self.entries[(player or self.players[0]).rank]

    @property
    def is_over(self) -> bool:
        return self.has_begun and len(self.players) == 1

    def advance(self, step: int, n_updates: int, train: Callable[[Entry, int], None]) -> None:
        """After the leader has made some updates.

        :param train: ``f(entry, count)``, which updates the learner and then moves its targets ``moves`` times.
        """
        self.owed += PACE * n_updates * self.has_begun
        is_due = (done := (step - self.start) / (self.end - self.start)) >= self.next_review
        if self.owed < BURST and not is_due:
            return
        self._weights.find()
        if not all(self._weights.fits(x.snapshot) for x in self.players if x.snapshot):
            self.forget_copies()
        if not self.has_begun:
            if self.mean_length == 1:  # Episodes of one step have no horizon.
                self.entries = [x for x in self.entries if x[:2] == self.entries[0][:2]]
            self._enter([Player(rank, self._weights.take() if rank else None) for rank in range(len(self.entries))])
            self.has_begun, self.owed, self.moves = True, 0.0, 0
        count = int(self.owed)
        for player in self.players[1:] if count else ():
            try:
                with self._weights.learning_as(player.snapshot):  # type: ignore[arg-type]
                    train(self.entry(player), count)
            except FloatingPointError:
                self._drop(player)
        if count:
            self.owed, self.moves, self.n_updates = self.owed - count, 0, self.n_updates + count
        if is_due:
            self.next_review = (int(done * N_REVIEWS + 1e-9) + 1) / N_REVIEWS
            self._review(step, done)

    def forget_copies(self) -> None:
        self.entries.insert(0, self.entries.pop(self.players[0].rank))
        self.has_begun = False
        self._enter([Player(0)])

    def _review(self, step: int, done: float) -> None:
        scores = {x: self._scores(x, step - WINDOW * (self.end - self.start)) for x in self.players}

        def is_clearly_ahead(player: Player, other: Player) -> bool:
            return (
                min(len(scores[player]), len(scores[other])) >= ENOUGH
                and lead_of(scores[player], scores[other]) > CLEAR
            )

        def best(players: list[Player]) -> Player:
            winner, *others = sorted(players, key=lambda x: x.rank)
            for player in others:
                own, theirs = self.entry(player), self.entry(winner)
                handicap = HIGH_HANDICAP if own.gamma < theirs.gamma or own.imitates < theirs.imitates else HANDICAP
                winner = player if lead_of(scores[player], scores[winner]) > handicap else winner
            return winner

        def is_beaten(player: Player, other: Player) -> bool:
            """A short horizon that is behind a longer one will not catch up."""
            own, theirs = self.entry(player), self.entry(other)
            return own.gamma < theirs.gamma and own.imitates == theirs.imitates and is_clearly_ahead(other, player)

        staying = [x for x in scores if not any(is_beaten(x, other) for other in scores)]
        if done >= FINAL:
            staying = [best(staying)]
        elif done >= HEAT and len(staying) > 2:
            first, *challengers = sorted(staying, key=lambda x: x.rank)
            staying = [first, best(challengers)]
        leader = self.players[0]
        ahead = [x for x in staying if leader not in staying or is_clearly_ahead(x, leader)]
        self._lead(best(ahead or [leader]))
        for player in scores.keys() - staying:
            self._drop(player)
