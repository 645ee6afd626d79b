"""One step as the replay buffer takes it, and as the bytes that go to the learner's process and into the journal."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_axiom.replay import AxiomReplayBuffer
from sb3_axiom.replay.experience import ExperienceReader
from sb3_axiom.spaces import Arrays, ObservationCodec


@dataclass(slots=True)
class Outcome:
    """What ``observe`` was told, checked."""

    #: Encoded, as a batch of one.
    action: np.ndarray
    reward: float
    next_observation: Arrays | None
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    is_demo: bool
    #: The reward terms' amounts and whether it is a trap, once they have been measured.
    measured: tuple[np.ndarray, np.ndarray] | None = None


def blank_observation(codec: ObservationCodec) -> Arrays:
    """A batch of one that lies in the space, with every action legal."""
    return {x.name: np.clip(int(x is codec.mask), x.low, x.high).astype(x.dtype)[None] for x in codec.leaves}


class Record:
    """Its arrays stay in place. They hold numbers alone: whatever an ``info`` had has been read by then."""

    def __init__(self, buffer: AxiomReplayBuffer) -> None:
        codecs, self._handles_timeouts = (
            (buffer.observation_codec, buffer.action_codec),
            buffer.handle_timeout_termination,
        )
        self._reader = reader = ExperienceReader(*codecs, buffer.terms, buffer.info_keys)
        blank, info = codecs[0].from_arrays(blank_observation(codecs[0])), dict.fromkeys(buffer.info_keys, 0)
        self.arrival = arrival = reader.read(
            blank, blank, np.zeros(codecs[1].width), np.zeros(1), np.zeros(1), [info], True
        )
        #: The model's lifetime steps, with this one.
        self.number = np.zeros(1, np.int64)
        self.is_first, self.is_demo, self.is_success = (
            np.zeros(1, np.bool_),
            np.zeros(1, np.bool_),
            np.full(1, -1, np.int8),
        )
        steps = arrival.steps
        fields = {"number": self.number, "lane": arrival.lanes, "is_first": self.is_first, "is_demo": self.is_demo}
        fields |= {f"observation/{key}": values for key, values in steps.observations.items()}
        fields |= {"action": steps.actions, "reward": steps.rewards}
        fields |= {f"next_observation/{key}": values for key, values in steps.next_observations.items()}
        fields |= {"terminated": steps.terminated, "is_last": steps.ends}
        fields |= {"is_success": self.is_success, "is_trap": arrival.is_trap}
        fields |= {f"info/{key}": arrival.infos[:, column] for column, key in enumerate(buffer.info_keys)}
        fields |= {f"amount/{key}": arrival.amounts[:, column] for column, key in enumerate(buffer.terms.by_name)}
        #: Each field's name, dtype and shape, in their order.
        self.layout = [[name, x.dtype.str, list(x.shape[1:])] for name, x in fields.items()]
        self._views = [x.ravel().view(np.uint8).data for x in fields.values()]
        ends = np.cumsum([len(view) for view in self._views]).tolist()
        self._spans, self.size = list(map(slice, [0, *ends], ends)), ends[-1]

    def read(self, seen: Arrays, following: Arrays, outcome: Outcome, measures: bool = True) -> None:
        """:param seen: With the features of the observation stages, as is ``following``."""
        reader, arrival, info = self._reader, self.arrival, outcome.info
        first, last = map(reader.observation_codec.from_arrays, (seen, following))
        ends = outcome.terminated or outcome.truncated
        reader.read(first, last, outcome.action, np.array([outcome.reward]), np.array([ends]), [info], False)
        arrival.steps.terminated[0] = outcome.terminated if self._handles_timeouts else ends
        self.is_demo[0], self.is_success[0] = (
            outcome.is_demo,
            bool(x) if (x := info.get("is_success")) is not None else -1,
        )
        if outcome.measured:
            arrival.amounts[...], arrival.is_trap[...] = outcome.measured
        elif reader.terms.by_name and measures:
            arrival.is_trap[0] = False
            reader.measure(arrival, arrival.steps, [info], outcome.is_demo)
            outcome.measured = arrival.amounts.copy(), arrival.is_trap.copy()

    def pack(self) -> bytes:
        return b"".join(self._views)

    def unpack(self, data: bytes) -> None:
        for view, span in zip(self._views, self._spans, strict=True):
            view[:] = data[span]
