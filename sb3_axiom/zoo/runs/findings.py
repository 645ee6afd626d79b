"""Diagnosing a run, with the objective that it names."""

import json
import warnings
from contextlib import suppress
from dataclasses import asdict

import numpy as np

from sb3_axiom.diagnosis import Finding, Objective, diagnose, evidence_of
from sb3_axiom.files import atomic_write
from sb3_axiom.stock.views import view_of
from sb3_axiom.zoo.config.registration import register_env
from sb3_axiom.zoo.runs import measures
from sb3_axiom.zoo.runs.folder import Run
from sb3_axiom.zoo.runs.history import read_metrics
from sb3_axiom.zoo.runs.trained import load_trained


def findings_of(run: Run, model: object) -> list[Finding]:
    """:param model: The run's, with its replay buffer."""
    evidence = evidence_of(model)
    if key := run.experiment.best_on:
        name = measures.logged_name(measures.name_of(key))
        both = (f"rollout/{name}", "rollout/ep_rew_mean"), (f"eval/{name}", "eval/mean_reward")
        pairs = [(row[x], row[y]) for row in read_metrics(run) for x, y in both if x in row and y in row]
        evidence.objective = Objective(key, *np.reshape(pairs, (-1, 2)).T)
    return diagnose(evidence)


def keep_findings(run: Run, model: object) -> None:
    """In a file of their own, since the steps behind them are gone by the time that a lost result is written again."""
    run.findings.unlink(missing_ok=True)
    if not view_of(model).has_replay_buffer:
        return
    try:
        findings = findings_of(run, model)
    except ValueError as error:  # A run that cannot be diagnosed has still been trained.
        warnings.warn(f"{run.folder} was not diagnosed: {error}", stacklevel=2)
        return
    with atomic_write(run.findings) as file:
        file.write(json.dumps([*map(asdict, findings)], indent=2).encode())


def kept_findings(run: Run) -> list[Finding] | None:
    """None if the folder has none, or a damaged file of them."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return [Finding(**each) for each in json.loads(run.findings.read_bytes())]
    return None


def diagnose_run(run: Run) -> list[Finding]:
    """From the steps that the folder keeps, or else as they were found when training ended."""
    experiment, result = run.experiment, run.result
    if not view_of(experiment.cls).has_replay_buffer:
        raise ValueError(
            f"a diagnosis reads the replay buffer, and {experiment.algo} has none; try dqn or sac for a while"
        )
    if result is None and run.checkpoint.exists():
        register_env(experiment.env, experiment.gym_packages)
        return findings_of(run, view_of(experiment.cls).load_checkpoint(run.checkpoint, None, "cpu"))
    if run.replay_buffer.exists():
        model = load_trained(run.folder).model
        model.load_replay_buffer(run.replay_buffer)  # type: ignore[attr-defined]
        return findings_of(run, model)
    if (findings := kept_findings(run)) is None:
        raise ValueError(
            f"{run.folder} keeps neither steps nor findings; train it again, or further with --resume and -n"
        )
    return findings


def report(findings: list[Finding]) -> str:
    if not findings:
        return 'The diagnosis found nothing wrong. If the run does not learn, see "If nothing is found" in docs/diagnosis.md.'
    head = (
        f"The diagnosis has {len(findings)} finding{'s' * (len(findings) > 1)}; docs/diagnosis.md explains each kind."
    )
    return "\n\n".join([head, *map(str, findings)])
