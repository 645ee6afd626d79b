"""``Transitions``: logged steps in the environment's own units."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_axiom import registry
from sb3_axiom.data.account import Account
from sb3_axiom.data.encoding import EncodedSteps, encode
from sb3_axiom.data.episodes import as_steps, breaks, count_ends, only
from sb3_axiom.data.fields import Field, Origin, as_column, as_field, as_flags, as_infos, check_lengths, named
from sb3_axiom.data.joining import join
from sb3_axiom.data.npz import write_npz
from sb3_axiom.files import PathLike
from sb3_axiom.spaces import ActionCodec, Arrays, Codebook, ObservationCodec

if TYPE_CHECKING:
    import pandas as pd


@contextmanager
def errors_from(source: object) -> Iterator[None]:
    """Begin the message of a ``ValueError`` with the log that it is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error.__cause__


def split_options(source: Any) -> tuple[Any, dict[str, Any]]:
    """A source and its options, from ``{"path": source, **options}`` or from the source alone."""
    options = dict(source) if isinstance(source, Mapping) and "path" in source else {"path": source}
    return options.pop("path"), options


@dataclass(eq=False, repr=False)
class Transitions:
    """Logged steps, one row each, in the environment's own units. The steps of an episode are adjacent and in order.

    Make one with ``record_demos``, ``load``, ``from_arrays`` or ``from_dataframe``. ``a + b`` joins two.
    ``log[index]`` takes steps by a slice, by positions or by a boolean mask, and ``log.episodes[index]`` whole episodes.

    :param observations: An array or, for a Dict or Tuple space, a dict of arrays by leaf name (keys joined with dots).
    :param actions: In the same form.
    :param rewards: One number a step.
    :param next_observations: What each step led to: at the end of an episode, its last observation.
    :param terminations: Whether the step reached a terminal state.
    :param truncations: Whether the episode was cut after the step, by a time limit for one.
    :param infos: One number a step for each ``info`` field that was logged.
    :param origin: The file and rows that errors name.
    :param account: How the log was read: the columns used and passed over, the rows dropped or moved, and how episodes ended.
    :param codebook: For a table: how its columns, categories and labels stand for these observations and actions.
    """

    observations: Field
    actions: Field
    rewards: np.ndarray
    next_observations: Field
    terminations: np.ndarray
    truncations: np.ndarray
    infos: Arrays = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    account: Account = field(default_factory=Account)
    codebook: Codebook | None = None

    def __post_init__(self) -> None:
        for name in ("observations", "actions", "next_observations"):
            setattr(self, name, as_field(name, getattr(self, name)))
        self.rewards = as_column("rewards", self.rewards)
        self.terminations = as_flags("terminations", self.terminations, self.origin)
        self.truncations = as_flags("truncations", self.truncations, self.origin)
        self.infos = as_infos(self.infos)
        check_lengths(self._fields())
        if not self.account.steps:
            self.account.steps, self.account.rows = len(self), self.account.rows or len(self)
            self.account.ends = self.account.ends or count_ends(self._fields())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"account": Account(), **state})  # A pickle from the first release has none.

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        source = f" from {self.origin.source}" if self.origin.source else ""
        return f"<Transitions: {len(self)} steps{source}>"

    def __getitem__(self, index: Any) -> "Transitions":
        """A copy of some steps. An episode is truncated wherever the step that followed is left out."""
        fields = only(_positions(index, len(self), "step"), self._fields() | {"origin": self.origin})
        account = replace(self.account, rows=0, steps=0, ends={}, notes=[*self.account.notes])
        return replace(self, **fields, account=account)

    #: Or ``__getitem__`` would make it a sequence of sequences without end.
    __iter__ = None

    def __add__(self, other: "Transitions") -> "Transitions":
        return self.concatenate([self, other]) if isinstance(other, Transitions) else NotImplemented

    def __radd__(self, other: int) -> "Transitions":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # Where sum() starts.

    @property
    def episodes(self) -> "Episodes":
        """The episodes, to count, iterate over and choose from."""
        return Episodes(self)

    @classmethod
    def concatenate(cls, logs: "Iterable[Transitions]") -> "Transitions":
        """The steps of several logs in turn. Each one's last episode ends with it.

        Their observations and actions must have the same parts and shapes. Tables are matched by their columns' names,
        and their categories and labels are numbered afresh. An ``info`` field that a log lacks is 0 there, with a warning.
        """
        if not (logs := list(logs)):
            raise ValueError("the list of logs is empty")
        for at, log in enumerate(logs):
            if not isinstance(log, Transitions):
                raise TypeError(
                    f"logs[{at}] is a {type(log).__name__}, not a Transitions; to read it, use Transitions.load"
                )
            log.__post_init__()  # The attributes may have been replaced.
        return cls(**join(logs)) if len(logs) > 1 else logs[0]

    def _fields(self) -> dict[str, Field]:
        names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations", "infos")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def load(cls, source: Any, **options: Any) -> "Transitions":
        """Read logged steps with the first plugin that knows the source.

        :param source: The path of an ``.npz``, CSV, Parquet or Excel file, a Minari dataset or its id, a replay buffer,
            a DataFrame, a dict of arrays, or ``{"path": path, **options}``. A ``Transitions`` is returned as it is.
            A list of any of these is joined, as by ``concatenate``.
        :param options: For tables, those of ``from_dataframe``, and these for files: ``separator``, one character;
            ``encoding``; ``header=False``, to give columns by their positions from 0; and a workbook's ``sheet``.
        """
        source, own = split_options(source[:] if isinstance(source, Episodes) else source)
        options = own | options
        if isinstance(source, Transitions) and not options:
            return source
        request = {"path": source, **options} if options else source
        loaded = registry.plugin_manager().hook.axiom_load_transitions(source=request)
        if isinstance(loaded, Transitions):
            return loaded
        if loaded is not None:
            raise TypeError(f"a plugin's axiom_load_transitions gave a {type(loaded).__name__}, not a Transitions")
        is_path = isinstance(source, str | os.PathLike)
        if is_path and not os.path.exists(os.path.expanduser(source)):
            raise FileNotFoundError(f"{source}: no such file")
        raise ValueError(
            f"no loader reads {source if is_path else f'a {type(source).__name__}'}; give a Transitions, an .npz, "
            ".csv, .parquet or .xlsx file, a Minari id or a replay buffer, or use Transitions.from_arrays or .from_dataframe"
        )

    @classmethod
    def from_arrays(
        cls,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any = None,
        terminations: Any = None,
        truncations: Any = None,
        infos: Mapping[str, Any] | None = None,
        *,
        origin: Origin | None = None,
        account: Account | None = None,
        codebook: Codebook | None = None,
    ) -> "Transitions":
        """Logged steps from arrays, from dicts or tuples of arrays, or from lists with one value a step.

        :param next_observations: If None, each is the following row. An episode may then have one observation more than
            it has steps; if it has not, and did not terminate, its last step is dropped.
        :param terminations: If None, no step terminates.
        :param truncations: If None, no episode is cut.
        :param account: For a loader: what it has to say of its own reading. Its warnings are issued here.
        :param codebook: For a loader: what it learned about the columns.
        """
        origin, account = origin or Origin(), account or Account()
        fields = {"observations": observations, "actions": actions, "rewards": rewards, "infos": infos}
        fields |= {"next_observations": next_observations, "terminations": terminations, "truncations": truncations}
        log = cls(**as_steps(fields, origin, account), account=account, codebook=codebook)
        account.warn(origin.source)
        return log

    @classmethod
    def from_dataframe(
        cls,
        frame: "pd.DataFrame",
        columns: Mapping[str, Any] | None = None,
        *,
        episode: str | Sequence[str] | None = None,
        order: str | Sequence[str] | None = None,
        action_labels: Mapping[Any, float] | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        ends: str | None = None,
        max_gap: float | str | timedelta | None = None,
        categories: str | Sequence[str] | None = None,
        fill_blanks: bool = False,
        one_step: bool = False,
        outcomes: str | Sequence[str] | None = None,
        keep_last: bool = False,
    ) -> "Transitions":
        """Logged steps from a table with one row a step.

        :param columns: For each field whose columns are not named after it, a column, a list of columns (a vector), or
            a mapping from leaf names to either: ``{"observations": ["level", "flow"], "rewards": "profit"}``.
            ``"probabilities"`` names the column with the chance that each logged action had.
        :param episode: The columns that together name a row's episode or machine. Their rows may be interleaved.
        :param order: The columns of numbers or dates that put an episode's rows in order.
        :param action_labels: The number for each action that is logged as text: ``{"off": 0, "on": 1}``.
        :param decimal: The decimal mark of numbers held as text, where the values leave it open.
        :param date_format: The ``strptime`` format of the first ``order`` column, where the values leave it open.
        :param ends: What an episode's end is when no flag marks it: ``"terminated"`` or ``"truncated"``.
        :param max_gap: Cut an episode where two rows lie further apart in ``order`` than this: a number or, for dates,
            a duration such as ``"2h"``. With ``"auto"``, further than 1.5 times what nine steps in ten stay within.
        :param categories: Columns to read as categories although they hold numbers, or very many texts.
        :param fill_blanks: Fill a blank observation with its column's median, beside an input that says it was blank,
            and cut the episode at a blank action or reward. A table with categories or labels of its own always is.
        :param one_step: Each row is a decision by itself, as in a contextual bandit, so every step terminates.
        :param outcomes: Unused columns that are results of the decision, and so cannot have confounded it.
        :param keep_last: Keep the last row of an episode that does not terminate, with its own observation as the next.
        """
        options = {name: value for name, value in locals().items() if name not in ("cls", "frame")}
        from sb3_axiom.data.tables.reading import read_tables

        return cls.from_arrays(**read_tables([frame], **options))

    def save(self, path: PathLike) -> None:
        """Write an ``.npz`` file at exactly this path. An earlier file stays whole until the new one is."""
        arrays = {key: values for name, part in self._fields().items() for key, values in named(name, part).items()}
        write_npz(path, arrays, self.codebook)

    def encode(
        self, observation_codec: ObservationCodec, action_codec: ActionCodec, name: str = "demos"
    ) -> EncodedSteps:
        """Check every step against a model's spaces, and convert it to the form that the replay buffer stores.

        :param name: What errors call the log, before its file, field and row.
        """
        with errors_from(f"{name} ({self.origin.source})" if self.origin.source else name):
            self.__post_init__()  # The attributes may have been replaced.
            if self.codebook and self.codebook.invented_codes and self.codebook.stage != "prepared":
                labels = next(column.labels for column in self.codebook.actions if column.labels)
                raise ValueError(
                    f"its actions are the labels {labels!s:.200}; give each label's number in the environment with "
                    "action_labels="
                )
            return encode(self, observation_codec, action_codec)


class Episodes:
    """A log's episodes. One ends where a step terminates, is truncated, or does not lead to the next row's observation.

    ``episodes[index]`` is a ``Transitions`` of one episode or, for a slice, positions or a boolean mask, of several.
    """

    def __init__(self, log: Transitions) -> None:
        log.__post_init__()  # The attributes may have been replaced.
        ends = log.terminations | log.truncations | breaks(log.observations, log.next_observations)
        self._log, self._starts = log, np.flatnonzero(np.append(True, ends[:-1]))
        #: Each episode's number of steps.
        self.lengths: np.ndarray = np.diff(self._starts, append=len(log))
        #: Each episode's sum of rewards, with no discount.
        self.returns: np.ndarray = np.add.reduceat(log.rewards, self._starts, dtype=np.float64)

    def __len__(self) -> int:
        return len(self._starts)

    def __repr__(self) -> str:
        return f"<Episodes: {len(self)}, with a mean return of {self.returns.mean():g}>"

    def __iter__(self) -> Iterator[Transitions]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, index: Any) -> Transitions:
        chosen = _positions(index, len(self), "episode")
        starts, lengths = self._starts[chosen], self.lengths[chosen]
        return self._log[np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)]


def _positions(index: Any, length: int, item: str) -> np.ndarray:
    """What a number, a slice, positions or a boolean mask choose among ``length`` items."""
    chosen = np.arange(*index.indices(length)) if isinstance(index, slice) else np.asarray(index)
    if chosen.dtype == bool:
        if chosen.shape != (length,):
            raise IndexError(f"the mask has shape {chosen.shape}, and the log has {length} {item}s")
        chosen = np.flatnonzero(chosen)
    if not chosen.size:
        raise ValueError(f"that chooses none of the log's {length} {item}s, and a log cannot be empty")
    if chosen.dtype.kind not in "iu" or chosen.ndim > 1 or isinstance(index, tuple):
        raise TypeError(
            f"choose {item}s by a number, a slice, a list of positions or a boolean mask, not {index!r:.80}"
        )
    if (outside := chosen[(chosen < -length) | (chosen >= length)]).size:
        raise IndexError(f"there is no {item} {outside[0]}: the log has {length}")
    return np.atleast_1d(chosen).astype(np.intp) % length
