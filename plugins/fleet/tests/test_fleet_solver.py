from itertools import product

import numpy as np
import pytest
from axiom_fleet import BridgeFleetEnv, Fleet, best_rule, evaluate_plan, random_return, roll_out, score, solve
from hypothesis import given, settings
from hypothesis import strategies as st


def test_the_known_figures():
    fleet = Fleet()
    optimum, rule = solve(fleet), best_rule(fleet)
    assert optimum.mean == pytest.approx(6696.27, abs=0.005)
    assert optimum.std == pytest.approx(443, abs=0.5)
    assert rule.mean == pytest.approx(6626.83, abs=0.005)
    assert [fleet.work_names[work] for work in rule.works[0, 0]] == ["none", "34", "31"]
    assert evaluate_plan(fleet, [0, 0, 0]).mean == pytest.approx(5481.26, abs=0.005)
    assert random_return(fleet) == pytest.approx(-855.91, abs=0.005)


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
def test_the_solver_finds_the_best_of_all_plans(seed):
    rng = np.random.default_rng(seed)
    fleet = Fleet(1, 0, horizon=2, transitions=rng.dirichlet([1, 1, 1], (2, 3)), costs=rng.uniform(0, 2000, 2))
    plans = [evaluate_plan(fleet, np.reshape(works, (2, 1, 3))).mean for works in product((0, 1), repeat=6)]
    rules = [evaluate_plan(fleet, works).mean for works in product((0, 1), repeat=3)]
    assert solve(fleet).mean == pytest.approx(max(plans))
    assert best_rule(fleet).mean == pytest.approx(max(rules))


def test_the_env_pays_what_the_solver_promises():
    env = BridgeFleetEnv(n_urban=10, n_rural=10, horizon=8, observe_year=True)
    plan, returns = solve(env.fleet), np.zeros(400)
    for episode in range(400):
        observation, _ = env.reset(seed=episode)
        for _ in range(8):
            observation, reward, *_ = env.step(plan.predict(observation)[0])
            returns[episode] += reward
    assert returns.mean() == pytest.approx(plan.mean, abs=3 * plan.std / 20)
    assert returns.std() == pytest.approx(plan.std, rel=0.1)


def test_the_optimum_scores_itself_with_no_error():
    fleet = Fleet(observe_year=True)
    plan = solve(fleet)
    assert score(plan, fleet, n_episodes=5) == pytest.approx((plan.mean, 0, plan.mean))


@pytest.mark.parametrize("rule", [[0, 3, 1], [0, 0, 0], [5, 4, 2]])
def test_the_score_agrees_with_the_exact_return(rule):
    fleet = Fleet()
    plan = evaluate_plan(fleet, rule)
    rollouts = roll_out(plan, fleet, n_episodes=601)
    assert rollouts.score.mean == pytest.approx(plan.mean, abs=3 * rollouts.score.standard_error)
    assert rollouts.returns.mean() == pytest.approx(plan.mean, abs=3 * plan.std / 601**0.5)
    assert rollouts.counts.sum((2, 3)).tolist() == [[20 * 601, 80 * 601]] * 30
    assert rollouts.counts.sum((0, 1)).argmax(1).tolist() == rule
    assert rollouts.costs.sum() == pytest.approx(rollouts.counts.sum((0, 1, 2)) @ fleet.costs)


def test_near_the_optimum_the_error_is_honest_and_far_below_a_plain_mean():
    fleet = Fleet()
    rule = best_rule(fleet)
    means, errors, _ = np.transpose([score(rule, fleet, n_episodes=20, seed=seed) for seed in range(40)])
    assert means.std() == pytest.approx(errors.mean(), rel=0.3)
    assert errors.mean() < rule.std / 20**0.5 / 20


def test_refusals():
    fleet = Fleet()
    with pytest.raises(ValueError, match="observe_year=True"):
        score(solve(fleet), fleet)
    with pytest.raises(ValueError, match="shape"):
        evaluate_plan(fleet, [0, 1])
    with pytest.raises(ValueError, match="from 0 to 5"):
        evaluate_plan(fleet, [0, 1, 6])
    with pytest.raises(ValueError, match="n_episodes"):
        score(best_rule(fleet), fleet, n_episodes=1)
