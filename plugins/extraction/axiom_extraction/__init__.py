"""Article extraction from generated web pages. Importing this package registers ``ArticleExtraction-v0``."""

from pathlib import Path
from typing import Any

import gymnasium as gym

from axiom_extraction.env import ArticleExtractionEnv
from axiom_extraction.pages import Page, Setting, generate_page
from axiom_extraction.scoring import DEMO_SEED, Score, demonstrations, score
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
N_DEMO_PAGES = 5000


@hookimpl
def axiom_register_envs() -> None:
    if ENV_ID not in gym.registry:
        gym.register(ENV_ID, entry_point="axiom_extraction.env:ArticleExtractionEnv")


@hookimpl
def axiom_zoo_configs() -> list[Path]:
    return [Path(__file__).parent / "zoo_configs"]


@hookimpl
def axiom_load_transitions(source: Any) -> Any:
    """Lets a zoo config name the search's demonstrations, which are in no file."""
    is_ours = isinstance(source, str) and source == f"extraction:{ENV_ID}"
    return demonstrations(N_DEMO_PAGES, DEMO_SEED) if is_ours else None


axiom_register_envs()
