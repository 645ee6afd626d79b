"""Undoing and redoing what a run does to the tensors that outlive it."""

from tempfile import SpooledTemporaryFile

import torch as th

from sb3_axiom.engines.record import Buffer

#: A snapshot of more bytes than this goes to a temporary file: it is as large as the weights and their optimisers' state.
MAX_BYTES_IN_MEMORY = 2**25
_CHUNK = 2**22


class Snapshot:
    """What torch's random generators hold now, and what some buffers hold when they are added."""

    def __init__(self, device: th.device) -> None:
        generators = [th.default_generator]
        if device.type == "cuda":
            generators.append(th.cuda.default_generators[device.index or 0])
        self._states = {generator: generator.get_state() for generator in generators}
        self._file = SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self.buffers: dict[Buffer, tuple[th.Tensor, ...]] = {}

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def add(self, buffer: Buffer) -> None:
        if buffer not in self.buffers:
            chunks = buffer.as_tensor().split(_CHUNK) if buffer.n_bytes else ()
            for chunk in chunks:
                self._file.write(bytearray(chunk.cpu().numpy()))
            self.buffers[buffer] = chunks

    def forget_generators(self) -> None:
        """For a run that has drawn nothing: whatever has moved them is another thread, whose draws must stand."""
        self._states.clear()

    def restore(self) -> None:
        for generator, state in self._states.items():
            generator.set_state(state)
        self._file.seek(0)
        for chunks in self.buffers.values():
            for chunk in chunks:
                chunk.copy_(th.frombuffer(bytearray(self._file.read(len(chunk))), dtype=th.uint8))

    def has_same_draws(self) -> bool:
        return all(th.equal(generator.get_state(), state) for generator, state in self._states.items())
