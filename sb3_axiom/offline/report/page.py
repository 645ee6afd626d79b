"""The report's figures, and the template that lays them out. The template escapes every value."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from importlib.resources import files
from typing import Any, Protocol

import jinja2
import numpy as np

import sb3_axiom
from sb3_axiom.data import Transitions
from sb3_axiom.data.tables.options import TableOptions
from sb3_axiom.offline.estimates import MIN_COVERAGE, Estimate
from sb3_axiom.offline.report import differences
from sb3_axiom.offline.wording import number, percent
from sb3_axiom.spaces import MASK_KEY

#: How many inputs get a table of their own, and how many are listed at all.
_TABLES, _LISTED = 3, 30


class Fitted(Protocol):
    """The attributes of a ``Fit``."""

    @property
    def model(self) -> Any: ...
    @property
    def estimate(self) -> Estimate: ...
    @property
    def candidates(self) -> Sequence[Any]: ...
    @property
    def log(self) -> Transitions: ...
    @property
    def seed(self) -> int | None: ...
    @property
    def baselines(self) -> Mapping[Any, Estimate]: ...
    @property
    def best_constant(self) -> Any: ...


def render(fit: Fitted) -> str:
    """The page, which holds no script and loads nothing."""
    estimate, log = fit.estimate, fit.log
    codebook, codec = log.codebook, fit.model.policy.action_codec
    operator, policy = (
        differences.parts_of(x, codebook, codec) for x in (estimate.decisions.operator, estimate.decisions.policy)
    )

    def amount(value: float, sign: bool = False) -> str:
        return number(value * estimate.per_step, sign)

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "number": number,
        "plain": _plain,
        "amount": amount,
        "percent": percent,
        "count": lambda count: f"{count:,}",
    }
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(
        fit=fit,
        estimate=estimate,
        account=log.account,
        source=log.origin.source,
        reward=estimate.reward,
        best=fit.baselines.get(fit.best_constant),
        place=_axis(_ends([estimate, *(x for action, x in fit.baselines.items() if action == fit.best_constant)])),
        place_candidate=_axis(_ends([candidate.estimate for candidate in fit.candidates])),
        place_part=_axis(end for rows in estimate.parts.values() for x in rows for end in (x.low, x.high)),
        mixes=[
            (x.name, differences.mix(x, y))
            for x, y in zip(operator[:_TABLES], policy, strict=False)
            if np.isfinite(x.values).any()
        ],
        columns=[column for column in codebook.inputs if column.leaf != MASK_KEY] if codebook else [],
        has_choice=codec.n_branches > 0,
        has_number=codec.n_parameters > 0,
        **_by_input(fit, operator, policy),
        listed=_LISTED,
        change=differences.CHANGE,
        needed_coverage=MIN_COVERAGE,
        version=sb3_axiom.__version__,
    )


def _plain(text: str) -> str:
    """Advice for a reader who does not program: words in place of each keyword."""

    def words(match: re.Match[str]) -> str:
        value = re.sub(r"[][{}']|: \[?\.\.\.\]?|^True$", "", match[2] or "")
        return f"the option “{match[1].replace('_', ' ')}”" + f" ({value})" * bool(value)

    names = "|".join(field.name for field in fields(TableOptions))
    text = re.sub(rf"(?<![\w'])({names})=(\[[^]]*\]|\{{[^}}]*\}}|'[^']*'|True|False|\d+(?:\.\d+)?)?", words, text)
    return text.replace("a lower gamma", "a shorter horizon").replace("a higher gamma", "a longer horizon")


def _ends(estimates: list[Estimate]) -> list[float]:
    """Of the intervals that count."""
    return [end for each in [x for x in estimates if x.is_covered] or estimates for end in each.interval]


def _axis(values: Iterable[float]) -> Callable[[float], str]:
    """A gain's place, in percent of the width of an axis that holds 0 and these."""
    ends = [0.0, *filter(math.isfinite, values)]
    low, span = min(ends), (max(ends) - min(ends)) or 1.0
    return lambda gain: f"{np.clip(10 + 80 * np.nan_to_num((gain - low) / span), 0, 100):.1f}%"


def _by_input(fit: Fitted, operator: list[differences.Part], policy: list[differences.Part]) -> dict[str, Any]:
    codebook, decisions = fit.log.codebook, fit.estimate.decisions
    if codebook is None:
        return {"drivers": [], "situations": []}
    readings = codebook.contract(fit.log.observations)
    drivers, situations = differences.drivers(fit.model, fit.log, readings), []
    for at, _ in drivers[:_TABLES]:
        rows = [
            {
                "name": name,
                "count": int(chosen.sum()),
                "operator": differences.typical(operator, chosen),
                "policy": differences.typical(policy, chosen),
                "departs": decisions.departs[chosen].mean(),
                "covered": decisions.covered[chosen].mean(),
            }
            for name, chosen in differences.situations(codebook.inputs[at], readings[:, at])
        ]
        situations.append((codebook.inputs[at].name, rows))
    return {"drivers": [(codebook.inputs[at].name, share) for at, share in drivers], "situations": situations}
