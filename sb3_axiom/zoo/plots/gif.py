"""Recording an episode as a GIF."""

from typing import Any

from PIL import Image
from stable_baselines3.common.vec_env import VecEnv

from sb3_axiom.files import PathLike, atomic_write

MAX_FRAMES = 1000


class GifRecorder:
    """Collects the first ``MAX_FRAMES`` frames of an env that was made with ``render_mode="rgb_array"``."""

    def __init__(self, env: VecEnv) -> None:
        self.env = env
        self.frames: list[Image.Image] = []

    def add_frame(self) -> None:
        if len(self.frames) == MAX_FRAMES:
            return
        frame = self.env.get_images()[0]
        if frame is None:
            raise ValueError("--gif needs an environment that renders to rgb_array, and this one gave no picture")
        self.frames.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))

    def save(self, path: PathLike) -> None:
        # Browsers slow down a frame that is shorter than 20 ms.
        fps: Any = self.env.metadata.get("render_fps") or 30
        duration = max(20, round(1000 / fps))
        with atomic_write(path) as file:
            self.frames[0].save(file, "GIF", save_all=True, append_images=self.frames[1:], duration=duration, loop=0)
