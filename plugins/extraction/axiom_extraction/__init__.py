"""Article extraction from generated web pages. Importing this package registers ``ArticleExtraction-v0``."""

from pathlib import Path

import gymnasium as gym

from axiom_extraction.env import ArticleExtractionEnv
from axiom_extraction.pages import Page, Setting, generate_page
from axiom_extraction.scoring import Score, demonstrations, score
from axiom_extraction.search import best_fixed_setting, best_fixed_thresholds, best_setting
from sb3_axiom import hookimpl

__all__ = [
    "ArticleExtractionEnv",
    "Page",
    "Score",
    "Setting",
    "best_fixed_setting",
    "best_fixed_thresholds",
    "best_setting",
    "demonstrations",
    "generate_page",
    "score",
]
ENV_ID = "ArticleExtraction-v0"


@hookimpl
def axiom_register_envs() -> None:
    if ENV_ID not in gym.registry:
        gym.register(ENV_ID, entry_point="axiom_extraction.env:ArticleExtractionEnv")


@hookimpl
def axiom_zoo_configs() -> list[Path]:
    return [Path(__file__).parent / "zoo_configs"]


axiom_register_envs()
