"""Whatever a function does, the default engine gives what the torch engine gives."""

import collections
import contextlib
import functools
import gc
import sys
import warnings
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_axiom import AxiomSAC
from sb3_axiom.engines import capturing, snapshot
from sb3_axiom.engines.record import Recording
from sb3_axiom.engines.selection import make_engine
from tests.envs import small

CPU = th.device("cpu")


def runs(engine_name, make, n_runs=8):
    """``make`` gives a function of a tensor, and what to change before each run. An error counts as a result."""
    th.manual_seed(0)
    function, change = make()
    engine = make_engine(lambda x: {"y": function(x).detach()}, CPU, engine_name, 0)
    run, results = engine.bind(inputs := np.zeros((3, 3), np.float32)), []
    for n in range(n_runs):
        inputs[...] = np.random.default_rng(n).normal(size=(3, 3))
        change(n)
        try:
            results.append(th.tensor(run()["y"]))
        except RuntimeError:
            results.append(None)
    return results, engine


def check(make, n_runs=8):
    (ours, engine), (expected, _) = (runs(name, make, n_runs) for name in ("auto", "torch"))
    th.testing.assert_close(ours, expected)
    return engine, expected


def with_knob(function, dtype=th.float32):
    """The knob is 1, and 2 from the sixth run on."""

    def make():
        knob = th.ones((), dtype=dtype)
        return lambda x: function(x, knob), lambda n: knob.fill_(1 + (n > 4))

    return make


class ReadsInBackward(th.autograd.Function):
    @staticmethod
    def forward(context, x, knob):
        context.knob = knob
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * th.tensor([context.knob]), None


def slope(function, x):
    return th.autograd.grad(function(x.requires_grad_()).sum(), x)[0]


HIDDEN_READS = {
    "list": lambda x, k: x * th.tensor([k, 1 - k])[0],
    "of the batch": lambda x, k: th.tensor([x.mean()]),
    "nested tuple": lambda x, k: x + th.as_tensor(((k,),)),
    "deque": lambda x, k: x + th.tensor(collections.deque([k])),
    "new_tensor": lambda x, k: x + x.new_tensor([k]),
    "legacy constructor": lambda x, k: x + th.LongTensor([k]),
    "index": lambda x, k: x[:, [k, 0]],
    "assignment": lambda x, k: x.__setitem__(([k, 0],), 7) or x,
    "slice": lambda x, k: x[k:].sum(),
    "tensor_split": lambda x, k: th.tensor_split(x, k[None])[0].sum(),
    "size": lambda x, k: th.ones(k, 2).sum() + x,
    "array": lambda x, k: x + float(np.array([k])[0]),
    "text": lambda x, k: x + ("2" in f"{k}"),
    "storage": lambda x, k: x + k.untyped_storage().tolist()[0],
    "dlpack": lambda x, k: x + int(np.from_dlpack(k)),
    "mapped method": lambda x, k: x + sum(map(th.Tensor.tolist, [k])),
    "backward pass": lambda x, k: slope(lambda x: ReadsInBackward.apply(x, k), x),
    "packed sequence": lambda x, k: nn.utils.rnn.pack_padded_sequence(x, k.expand(3)).data.sum(),
}


@pytest.mark.parametrize("name", HIDDEN_READS)
def test_a_tensor_that_is_read_behind_the_dispatcher_is_not_frozen(name):
    engine, _ = check(with_knob(HIDDEN_READS[name], th.int64))
    assert engine.obstacle


def factorised(x, k):
    return th.linalg.cholesky(th.eye(3) * (1.5 - k)) + x


def caught(x, k):
    try:
        return factorised(x, k)
    except RuntimeError:
        return -x


def suppressed(x, k):
    with contextlib.suppress(RuntimeError):
        x = factorised(x, k)
    return x


CHECKS = {
    "assertion": lambda x, k: th._assert_async(k < 2) or x,
    "factorisation": factorised,
    "unused inverse": lambda x, k: [th.linalg.inv(th.eye(3) * (2 - k)), x][1],
    "unused gather": lambda x, k: [x.gather(0, (2 * k).long().view(1, 1)), x][1],
    "unread part of a gather": lambda x, k: x[0].gather(0, (th.arange(3) * k).long())[:1] + 1,
    "division of integers": lambda x, k: [1 // (2 - k).long(), x][1],
    "probability": lambda x, k: [th.bernoulli(k), x][1],
}


@pytest.mark.parametrize("name", CHECKS)
def test_what_torch_raises_on_is_raised_by_a_replay(name):
    engine, results = check(with_knob(CHECKS[name]))
    assert engine.obstacle is None and results[4] is not None and results[5] is None


@pytest.mark.parametrize("function", [caught, suppressed])
def test_an_error_that_the_function_would_catch_is_caught(function):
    engine, results = check(with_knob(function))
    assert "may catch an error" in engine.obstacle and None not in results


def second_network(optimizer_class, **options):
    network = nn.Linear(3, 1)
    optimizer = optimizer_class(network.parameters(), lr=0.1, **options)
    schedule = th.optim.lr_scheduler.StepLR(optimizer, 4, 0.1)

    def function(x):
        optimizer.zero_grad()
        (loss := network(x).square().mean()).backward()
        optimizer.step()
        return loss

    return function, lambda n: n and schedule.step()


class Tempered(nn.Module):
    temperature: float

    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def forward(self, x):
        return x / self.temperature


def annealed(module, call=None):
    return lambda x: (call or module)(x), lambda n: setattr(module, "temperature", 1.0 + (n > 4))


def scripted():
    if not hasattr(th.jit, "script"):
        pytest.skip("this release of torch has no TorchScript")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return th.jit.script(Tempered())


@dataclass(slots=True)
class Slotted:
    temperature: float = 1.0

    def __call__(self, x):
        return x / self.temperature


def reloaded():
    def function(x):
        return x

    return function, lambda n: n == 5 and setattr(function, "__code__", (lambda x: -x).__code__)


def spectral():
    layer = nn.utils.spectral_norm(nn.Linear(3, 3))
    return layer, lambda n: n == 5 and setattr(next(iter(layer._forward_pre_hooks.values())), "eps", 9.0)


def averaged():
    model = th.optim.swa_utils.AveragedModel(nn.Linear(3, 3))
    return model, lambda n: n == 5 and setattr(model, "module", nn.Tanh())


def other_class():
    layer = nn.Tanh()
    return layer, lambda n: n == 5 and setattr(layer, "__class__", nn.Sigmoid)


def unhooked():
    layer = nn.Tanh()
    layer.register_forward_hook(lambda layer, x, y: -y)
    return layer, lambda n: n == 5 and setattr(layer, "_forward_hooks", collections.OrderedDict())


def moved_in_its_dict():
    table = {"old": 0, "scale": 1.0, "other": 3.0}

    def change(n):
        table["old"], table["scale"] = table.pop("old"), table.pop("scale") + (n == 5)

    return lambda x: x * table["scale"], change


def reordered(table, change):
    return lambda x: x * next(iter(table.values())), lambda n: n == 5 and change(table)


def reordered_hooks():
    layer = nn.Tanh()
    first = layer.register_forward_hook(lambda layer, x, y: y + 1)
    layer.register_forward_hook(lambda layer, x, y: y * 2)
    return layer, lambda n: n == 5 and layer._forward_hooks.move_to_end(first.id)


def new_default():
    def function(x, scale=1.0):
        return x * scale

    return function, lambda n: n == 5 and setattr(function, "__defaults__", (2.0,))


def cached_tensor():
    weight = functools.lru_cache(lambda: th.rand(3))
    return lambda x: x * weight(), lambda n: n == 5 and weight.cache_clear()


def transposed_where_it_lies():
    weight = th.rand(3, 3)
    return lambda x: x @ weight, lambda n: n == 5 and weight.t_()


def one_array_twice():
    array = np.ones(6, np.float32)
    first, second = th.from_numpy(array[:3]), th.from_numpy(array[1:4])
    return lambda x: (second * 2) + first.add_(x[0]), lambda n: None


STATE = {
    "RMSprop and StepLR": lambda: second_network(th.optim.RMSprop),
    "SGD and StepLR": lambda: second_network(th.optim.SGD),
    "fused Adam and StepLR": lambda: second_network(th.optim.Adam, fused=True),
    "TorchScript": lambda: annealed(scripted()),
    "TorchScript in a Sequential": lambda: annealed(module := scripted(), nn.Sequential(module)),
    "TorchScript's method": lambda: annealed(module := scripted(), module.forward),
    "slots": lambda: annealed(Slotted()),
    "weak reference": lambda: annealed(module := Tempered(), lambda x, ref=weakref.ref(module): ref()(x)),  # noqa: B008
    "weak proxy": lambda: annealed(module := Tempered(), weakref.proxy(module)),
    "reloaded code": reloaded,
    "a hook's attribute": spectral,
    "a module outside torch.nn": averaged,
    "another class": other_class,
    "hooks taken off": unhooked,
    "moved in its dict": moved_in_its_dict,
    "order of a dict": lambda: reordered({"a": 1.0, "b": 2.0}, lambda table: table.update(a=table.pop("a"))),
    "move_to_end": lambda: reordered(collections.OrderedDict(a=1.0, b=2.0), lambda table: table.move_to_end("a")),
    "order of hooks": reordered_hooks,
    "new default": new_default,
    "cached tensor": cached_tensor,
    "transposed in place": transposed_where_it_lies,
    "one array under two tensors": one_array_twice,
    "seeding": lambda: (lambda x: th.manual_seed(3) and th.rand(3), lambda n: None),
}


@pytest.mark.parametrize("name", STATE)
def test_state_is_followed_wherever_it_is_kept(name):
    check(STATE[name])


def lstm():
    layer = nn.LSTM(3, 4)
    return lambda x: slope(lambda x: layer(x)[0], x)


def attention():
    layer = nn.TransformerEncoderLayer(3, 1, 8)
    return lambda x: slope(lambda x: layer(x[:, None]).sin(), x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: slope(lambda x: th.autograd.grad((x.abs() * x).sum(), x, create_graph=True)[0].square(), x),
        lambda: lambda x: x.unsqueeze_(0).mul_(2),
        lambda: th.no_grad()(lambda x: x.type_as(x).view_as(x).float().data + 1),
        lambda: lambda x: th.distributions.Normal(x, 1.0, validate_args=False).log_prob(x.T),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
        lstm,
        attention,
    ],
)
def test_ordinary_torch_stays_on_the_fused_engine(make):
    assert check(lambda: (make(), lambda n: None))[0].obstacle is None


def test_state_that_no_guard_sees_is_found_by_a_later_check():
    settings = SimpleNamespace(scale=1.0)
    name = "".join(["sca", "le"])
    engine = make_engine(lambda x: {"y": x * functools.reduce(getattr, [name], settings)}, CPU, "auto", 0)
    run = engine.bind(np.ones(2, np.float32))
    assert [run()["y"][0] for _ in range(30)] == [1] * 30 and engine.obstacle is None
    settings.scale = 2.0
    with pytest.warns(RuntimeWarning, match="cannot watch"):
        for _ in range(capturing.CHECK_INTERVALS[1]):
            (engine.replay_of(run) or run)()
    assert [run()["y"][0] for _ in range(30)] == [2] * 30 and "cannot watch" in engine.obstacle


def test_autocast_that_begins_in_mid_run_is_followed():
    def function(x):
        return {"y": (x @ x).float()}

    run = make_engine(function, CPU, "auto", 0).bind(inputs := np.full((3, 3), 1 / 3, np.float32))
    exact = [run()["y"].copy() for _ in range(3)][-1]
    with th.autocast("cpu"):
        assert run()["y"].tolist() == function(th.from_numpy(inputs))["y"].tolist() != exact.tolist()


def test_the_guards_of_an_update_make_no_python_call_for_each_weight():
    model, calls = small(AxiomSAC).learn(30), []
    guards = next(iter(model._axiom.updater.engine._programs.values())).guards
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    change = guards.change()
    sys.setprofile(None)
    assert change is None and calls in (["change"], ["change", "_all_hold"])  # numba reports its own up to Python 3.11.


def test_checks_change_no_result_and_grow_apart(monkeypatch):
    def total():
        state, calls = th.zeros(3), []
        engine = make_engine(lambda x: {"y": state.add_(th.rand(3).exp() * x) + 0}, CPU, "fused", 0)
        monkeypatch.setattr(capturing, "Recording", lambda *args: calls.append(n) or Recording(*args))
        th.manual_seed(0)
        run = engine.bind(np.ones(3, np.float32))
        for n in range(400):  # noqa: B007
            run()
        return state, calls

    checked, calls = total()
    assert calls == [0, 1, 18, 83, 340]
    monkeypatch.setattr(capturing, "CHECK_INTERVALS", [1000])
    assert th.equal(checked, total()[0])


def test_a_run_is_undone_through_a_file_when_the_state_is_large(monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_BYTES_IN_MEMORY", 8)
    monkeypatch.setattr(snapshot, "_CHUNK", 20)

    def make():
        state = th.zeros(3, 3)
        return lambda x: state.add_(x), lambda n: None

    assert check(make)[0].obstacle is None


def test_a_recording_keeps_no_temporary_alive():
    made = []

    def function(x):
        made.append(weakref.ref((y := x + 1).untyped_storage()))
        return y * 2

    recording = Recording()
    recording.run(function, [th.ones(3)])
    assert len(recording.calls) == 2 and made[0]() is None


def test_an_owner_that_the_function_names_weakly_is_freed_with_no_collection():
    class Owner:
        def __init__(self):
            self.weight, reference = th.ones(3), weakref.ref(self)
            self.engine = make_engine(lambda x: {"y": x * reference().weight}, CPU, "fused", 0)
            self.run = self.engine.bind(np.ones(3, np.float32))

    gc.disable()
    try:
        owner = Owner()
        assert [owner.run()["y"][0] for _ in range(3)] == [1, 1, 1]
        references = [weakref.ref(x) for x in (owner, owner.engine, owner.weight.untyped_storage())]
        del owner
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
