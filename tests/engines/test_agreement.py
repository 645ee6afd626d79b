"""The test that holds the two engines together: the same weights, batch and noise give the same update."""

import copy
from itertools import combinations

import numpy as np
import pytest
import torch as th
from axiom_iql import IQL
from axiom_munchausen import MunchausenDQN
from gymnasium import spaces

from sb3_axiom import AxiomDDPG, AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomSAC, AxiomTD3, record_demos
from sb3_axiom.learner.inference import Inference
from sb3_axiom.stock.defaults import sb3_defaults
from tests.envs import Masked, Random, actions_of, box, small

MIXED = spaces.Dict(
    a=box(2, 3, high=50.0),
    b=spaces.Discrete(4, start=2),
    c=spaces.MultiDiscrete([3, 2], start=[-1, 5]),
    d=spaces.MultiBinary(2),
    e=spaces.Box(0, 255, (3, 3, 2), np.uint8),
    f=spaces.Discrete(9, start=1),
)
COMPONENTS = spaces.Dict(own=spaces.MultiDiscrete([3] * 4), rows=box(4, 2), common=box(1), f=spaces.Discrete(9))

EVERY_FAMILY = {
    "per": {"per": True},
    "n_steps": {"n_steps": 3},
    "scaling": {"normalize_obs": True, "reward_scale": "auto"},
    "clipping": {"max_grad_norm": 0.5, "max_grad_value": 0.02},
    "demos": {"demos": True},
    "layer_norm": {"policy_kwargs": {"layer_norm": True}},
    "dropout": {"policy_kwargs": {"dropout": 0.2}},
    "tanh": {"policy_kwargs": {"activation_fn": th.nn.Tanh}},
    "adamw": {"policy_kwargs": {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.1}}},
    "spaces": {"observations": MIXED, "policy_kwargs": {"scalar_keys": ["f"], "head_arch": [7]}},
}
CHOICE = {"double": {"double": True}, "dueling": {"dueling": True}, "noisy": {"noisy": True}, "masks": {"masks": True}}
SHARED = {
    "observations": COMPONENTS,
    "actions": spaces.MultiDiscrete([3] * 4),
    "policy_kwargs": {"shared_components": True},
}
Q_LEARNING = {"branches": {"actions": spaces.MultiDiscrete([4, 1, 2])}, "shared": SHARED, "polyak": {"tau": 0.3}}
Q_LEARNING["budget"] = {"budget": True}
CRITICS = {
    "critics": {"policy_kwargs": {"n_critics": 3, "share_features_extractor": True}},
    "residual": {"policy_kwargs": {"residual": True, "value_gain": 3.0}},
}
SWITCHES = {
    AxiomDQN: EVERY_FAMILY | CHOICE | Q_LEARNING | {"huber": {"td_loss": "huber"}},
    AxiomQRDQN: EVERY_FAMILY | CHOICE | Q_LEARNING | {"risk": {"risk": 0.4, "kappa": 0.3}},
    AxiomTD3: EVERY_FAMILY | CRITICS,
    AxiomSAC: EVERY_FAMILY
    | CRITICS
    | {"sde": {"use_sde": True}}
    | {"fixed": {"ent_coef": 0.3, "pessimism": 0.4, "actor_pessimism": 1.0}},
    AxiomHybrid: EVERY_FAMILY
    | CHOICE
    | {"one_vector": {"actions": spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2), box(2)])}},
    MunchausenDQN: {
        name: x for name, x in (EVERY_FAMILY | CHOICE | Q_LEARNING).items() if name not in ("double", "n_steps")
    },
    IQL: EVERY_FAMILY | {"branches": Q_LEARNING["branches"], "masks": CHOICE["masks"]},
}
OTHERS = {
    "leaky": {"policy_kwargs": {"activation_fn": th.nn.LeakyReLU}},
    "silu": {"policy_kwargs": {"activation_fn": th.nn.SiLU}},
    "l2": {"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 0.1, "betas": (0.8, 0.9)}}},
    "wide": {"batch_size": 37, "policy_kwargs": {"net_arch": [300, 33]}},
    "no_trunk": {"policy_kwargs": {"net_arch": []}},
}


def cases():
    def case(cls, names, is_slow=False):
        marks = [pytest.mark.slow] if is_slow else []
        return pytest.param(cls, names, id=f"{cls.__name__}-{'+'.join(names) or 'plain'}", marks=marks)

    seen = set()
    for cls, switches in SWITCHES.items():
        names = list(switches)
        # Every pair of switches, in few runs: cut them into four groups, and turn on each two of those.
        groups = [names[start::4] for start in range(4)]
        most = [name for name in names if name not in ("shared", "one_vector", "tanh")]
        yield from (case(cls, chosen) for chosen in [[], *(a + b for a, b in combinations(groups, 2)), most])
        # Each switch alone, for the first class that has it. The other classes, and each pair alone, take minutes.
        yield from (case(cls, [name], is_slow=name in seen) for name in [*names, *OTHERS])
        yield from (case(cls, pair, is_slow=True) for pair in combinations(names, 2))
        seen |= {*names, *OTHERS}
    yield pytest.param(AxiomHybrid, ["tanh", "spaces"], id="AxiomHybrid-saturated")
    yield pytest.param(AxiomSAC, ["spaces"], id="AxiomSAC-saturated")
    yield pytest.param(AxiomDDPG, [], id="AxiomDDPG")
    yield pytest.param(IQL, ["box", "per", "layer_norm"], id="IQL-continuous")


def make(cls, names, engine):
    options = {
        key: value
        for key, value in sb3_defaults(cls._family).items()
        if isinstance(value, bool) or key == "reward_scale"
    }
    options |= {"n_steps": 1, "policy_kwargs": {"net_arch": [12, 9]}}
    for name in sorted(names, key=lambda name: name == "shared"):
        switch = (SWITCHES.get(cls, {}) | OTHERS | {"box": {"actions": box(2)}})[name]
        options |= switch | {"policy_kwargs": options["policy_kwargs"] | switch.get("policy_kwargs", {})}
    kind = Masked if options.pop("masks", False) else Random
    env = kind(options.pop("observations", None), options.pop("actions", actions_of(AxiomDQN if cls is IQL else cls)))
    if options.get("budget"):
        sizes = np.atleast_1d(getattr(env.action_space, "nvec", 3))
        is_any = kind is Masked or options.get("demos")
        options["budget"] = {
            "costs": [list(range(n)) for n in sizes],
            "limit": (sizes - 1).sum() / (1 if is_any else 2),
        }
    if options.get("demos"):
        env.action_space.seed(0)
        expert = env.legal_action if kind is Masked else env.action_space.sample
        options |= {"demos": record_demos(env, lambda obs: expert(), 2, seed=0), "pretrain_steps": 0}
    return small(cls, env, engine=engine, gradient_steps=0, learning_rate=1e-3, **options)


def trained(phase):
    return phase.optimizer.param_groups[0]["params"]


def joined(tensors):
    return th.cat([tensor.detach().ravel() for tensor in tensors]).numpy()


def close(fused, reference, tolerance):
    np.testing.assert_allclose(fused, reference, rtol=0, atol=tolerance * max(np.abs(reference).max(initial=0), 1e-3))


@pytest.mark.filterwarnings("ignore:this policy keeps its own statistics")
@pytest.mark.parametrize(("cls", "names"), list(cases()))
def test_the_engines_make_the_same_update(cls, names):
    fused, reference = (make(cls, names, engine) for engine in ("fused", "torch"))
    start = np.random.default_rng(0).normal(0, 0.3, len(fused.policy.parameters_to_vector())).astype(np.float32)
    start /= 4 if "wide" in names else 1
    for model in (fused, reference):
        model.policy.load_from_vector(start)  # Targets differ from the online networks, and no layer is zero.
        model.learn(24)
    is_faint = {}
    for _ in range(2):
        for model in (fused, reference):
            model.train(1)
            model.move_targets()
        for ours, theirs in zip(fused.phases(), reference.phases(), strict=True):
            gradients = [joined(p.grad for p in trained(x)) for x in (ours, theirs)]
            close(*gradients, 2e-4)
            # Adam's first moment is a running mean of the clipped gradients.
            moments = [joined(x.optimizer.state[p]["exp_avg"] for p in trained(x)) for x in (ours, theirs)]
            close(*moments, 2e-4)
            # Where a gradient is 0 but for rounding, Adam makes a whole step of the rounding. And behind a saturated tanh,
            # 1 − y² is 0 or 1e-7 by the last bit of y, which differs between CPUs and libraries. The gradient is then as
            # small as Adam's eps, and that bit decides a good part of a step.
            size = np.abs(gradients).max(axis=0)
            is_faint[ours.name] = is_faint.get(ours.name, False) | ((size > 0) & (size < 1e-6))
            is_sound = ~is_faint[ours.name] & (np.abs(moments[1]) >= 1e-4 * np.abs(moments[1]).max())
            for parameters in (trained, lambda x: x.target.parameters())[: 1 + (ours.target is not None)]:
                vectors = [joined(parameters(x)) for x in (ours, theirs)]
                np.testing.assert_allclose(vectors[0][is_sound], vectors[1][is_sound], rtol=0, atol=2e-5)
        logged = {key: value for key, value in reference.logger.name_to_value.items() if key.startswith("train/")}
        assert {key: fused.logger.name_to_value[key] for key in logged} == pytest.approx(logged, rel=2e-4, abs=1e-5)
        fused.policy.load_from_vector(reference.policy.parameters_to_vector())  # So that those few do not spread.
    assert (fused.active_engine, reference.active_engine) == ("fused", "torch")
    for phase in reference.phases():
        assert joined(phase.optimizer.state[p]["exp_avg"] for p in trained(phase)).any()
    if fused.per:
        close(fused.replay_buffer.experience.tree.priorities, reference.replay_buffer.experience.tree.priorities, 1e-3)

    observations = reference.replay_buffer.draw(9, np.random.default_rng(0))[0].observations
    behaviour = fused._axiom.behaviour
    behaviour.perturb = None
    for _ in range(3):  # The first two are recorded.
        expected = Inference(behaviour, "torch").explore(observations, 0.0, copy.deepcopy(behaviour.rng))
        close(behaviour.act(observations, 0.0), expected, 1e-5)
