"""What ``live`` costs the caller, what it learns, and what it survives. Each command appends to live.jsonl.

    python benchmarks/live.py rig --seed 0      # 200 s in real time: the error, and the times of act and observe
    python benchmarks/live.py parity            # background=False against learn, on CartPole and Pendulum
    python benchmarks/live.py kills             # 30 kills of the caller and of the learner
    python benchmarks/live.py disk              # every write fails for a while
    python benchmarks/live.py streams           # memory over a million steps

It needs plugins/plants. ``kills`` and ``disk`` need Linux.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch as th
from axiom_plants import Rig, rig_p
from gymnasium.spaces import Box, Discrete

from sb3_axiom import AxiomDQN, AxiomSAC
from sb3_axiom.runtime import OnnxPolicy

RESULTS = Path(__file__).with_suffix(".jsonl")
#: Chosen on the seeds 100 to 102.
FOR_RIG = {"gamma": 0.5, "n_steps": 1, "target_entropy": -2.5}


def mean_error(controller):
    rig = Rig(1)
    return round(np.mean([x for x in (rig.tick(controller) for _ in range(1000)) if not rig.overridden]), 3)


def timed(function, *arguments, **options):
    """Its result, and its milliseconds on the wall and on this thread's CPU."""
    wall, cpu = time.perf_counter(), time.thread_time()
    result = function(*arguments, **options)
    return result, 1000 * np.array([time.perf_counter() - wall, time.thread_time() - cpu])


def rig(seed, ticks, is_default, **_):
    """The loop of examples/control_loop.py. Half a tick after the agent, a P controller runs on the same measurement."""
    model = AxiomSAC.from_spaces(
        "MlpPolicy", Box(-150, 150, (2,)), Box(-12, 12, (1,)), seed=seed, **({} if is_default else FOR_RIG)
    )
    plant, ours, theirs = Rig(10 + seed), np.zeros((ticks, 2)), np.zeros((ticks, 2))

    seen = np.zeros(2, np.float32)

    def control(measurement, _):
        volts, ours[tick] = timed(agent.act, measurement)
        seen[:] = measurement
        return volts

    with tempfile.TemporaryDirectory() as folder:
        load, start = psutil.getloadavg()[0], time.monotonic()
        with model.live(folder, steps=10_000) as agent:
            startup = time.monotonic() - start
            for tick in range(ticks):
                time.sleep(0.02 - time.monotonic() % 0.02)
                error = plant.tick(control)
                ours[tick] += timed(agent.observe, -error if is_default else -np.log1p(error), applied=plant.applied)[1]
                time.sleep(0.02 - (time.monotonic() + 0.01) % 0.02)
                theirs[tick] = timed(rig_p, seen, None)[1]
        policy = OnnxPolicy(Path(folder, "policy.onnx"))
    times = {"wall_ms": ours[:, 0], "cpu_ms": ours[:, 1], "p_wall_ms": theirs[:, 0]}
    yield {
        **{"seed": seed, "ticks": ticks, "defaults": is_default, "load": round(load, 1), "start_s": round(startup, 1)},
        **{"error": mean_error(lambda x, _: policy.predict(x)[0]), "p_error": mean_error(rig_p)},
        **{"steps": model.num_timesteps, "updates": model._n_updates, "problems": agent.problems},
        **{f"{name}_50_99_100": np.percentile(x, [50, 99, 100]).round(3).tolist() for name, x in times.items()},
    }


def parity(seed, **_):
    for cls, env_id, n_steps, horizon in [(AxiomDQN, "CartPole-v1", 30_000, 3), (AxiomSAC, "Pendulum-v1", 6000, 2)]:
        options = {"gamma": 0.99, "n_steps": horizon, "seed": seed}
        expected, env = cls("MlpPolicy", env_id, **options).learn(n_steps), gym.make(env_id)
        model, (obs, _) = (
            cls.from_spaces("MlpPolicy", env.observation_space, env.action_space, **options),
            env.reset(seed=seed),
        )
        with model.live(background=False, steps=n_steps) as agent:
            for _ in range(n_steps):
                obs, *outcome = env.step(agent.act(obs))
                agent.observe(outcome[0], obs, *outcome[1:])
                obs = env.reset()[0] if any(outcome[1:3]) else obs
        weights = [x.policy.parameters_to_vector() for x in (model, expected)]
        returns = [round(np.mean([x["r"] for x in each.ep_info_buffer][-10:]), 1) for each in (model, expected)]
        yield {
            "env": env_id,
            "seed": seed,
            "same_weights": np.array_equal(*weights),
            "last_returns_live_learn": returns,
        }


def counter():
    """Its steps name themselves, so that a lost or a doubled one shows."""
    return AxiomDQN.from_spaces("MlpPolicy", Box(0, 1e6, (1,)), Discrete(2), learning_starts=20)


def count(model, agent):
    agent.act([step := model.num_timesteps])
    agent.observe(step % 2, [step + 1])
    time.sleep(0.005)


def is_whole(model):
    steps = model.replay_buffer.experience.storage.to_steps().observations["obs"].ravel()
    return np.array_equal(steps, np.arange(model.num_timesteps))


def wait_for(condition, seconds=300):
    start = time.monotonic()
    while not condition():
        if time.monotonic() - start > seconds:
            raise TimeoutError
        time.sleep(0.01)
    return round(time.monotonic() - start, 2)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kills(seed, callers, **_):
    """Callers in turn run at 200 Hz and save twice a second. Each loses its learner, and is then killed itself.

    Every fifth is followed by one more that is killed while it starts.
    """
    rng, context = np.random.default_rng(seed), multiprocessing.get_context("fork")  # It saves each caller the imports.
    state, times = context.RawArray("d", 5), context.RawArray("d", 1_000_000)
    resumed, whole, steps, updates, told = range(5)

    def call(folder):
        warnings.simplefilter("ignore")
        with (model := counter()).live(folder, save_every=0.5) as agent:
            state[whole], state[resumed] = is_whole(model), model.num_timesteps
            while True:
                count(model, agent)
                times[model.num_timesteps] = time.monotonic()
                state[steps], state[updates], state[told] = model.num_timesteps, model._n_updates, len(agent.problems)

    def kill(caller):
        psutil.Process(caller.pid).suspend()
        children, now = psutil.Process(caller.pid).children(recursive=True), time.monotonic()
        caller.kill()
        caller.join()
        return now, wait_for(lambda: all(map(is_gone, children)), 10)

    def lost(n_resumed):
        n_lost = int(n_observed) - n_resumed
        seconds = round(killed_at - first_times[n_resumed + 1], 2) if n_lost > 0 else 0
        return {"killed": "caller", "steps_lost": max(n_lost, 0), "seconds_lost": seconds, "learner_gone_after_s": gone}

    with tempfile.TemporaryDirectory() as folder:
        n_observed = killed_at = gone = first_times = 0
        for life in range(callers):
            state[resumed] = state[told] = -1
            (caller := context.Process(target=call, args=[folder])).start()
            try:
                wait_for(lambda: state[told] == 0)
                if life:
                    yield lost(int(state[resumed])) | {"whole": bool(state[whole])}
                time.sleep(rng.uniform(0, 3))
                (learner,) = psutil.Process(caller.pid).children()
                learner.kill()
                told_after, (first, n_updates) = wait_for(lambda: state[told] > 0), state[steps : updates + 1]
                back = wait_for(lambda: state[updates] > n_updates)  # noqa: B023
                acted = int(state[steps] - first)
                yield {
                    "killed": "learner",
                    "told_after_s": told_after,
                    "learns_after_s": back,
                    "steps_meanwhile": acted,
                }
                time.sleep(rng.uniform(0, 3))
            finally:
                killed_at, gone = kill(caller)
            n_observed, first_times = state[steps], np.array(times)
            if life % 5 == 4:
                (caller := context.Process(target=call, args=[folder])).start()
                time.sleep(rng.uniform(0, 2))
                yield {"killed": "caller, starting", "learner_gone_after_s": kill(caller)[1]}
        (model := counter()).live(folder, background=False).close()
        yield lost(model.num_timesteps) | {
            "whole": is_whole(model),
            "files": sorted(x.name for x in Path(folder).iterdir()),
        }


def disk(**_):
    """For 5 seconds, neither process may write beyond a file's 2,000th byte."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        with (model := counter()).live(folder, save_every=1) as agent:
            both, counts = [psutil.Process(), *psutil.Process().children()], []
            for limit in (psutil.RLIM_INFINITY, 2000, psutil.RLIM_INFINITY):
                for process in both:
                    process.rlimit(psutil.RLIMIT_FSIZE, (limit, psutil.RLIM_INFINITY))
                for _ in range(1000):
                    count(model, agent)
                counts.append(model._n_updates)
        (again := counter()).live(folder, background=False).close()
    messages = [str(x.message).replace(folder, "FOLDER")[:60] for x in told]
    yield {
        "told": messages,
        "updates": counts,
        "steps": again.num_timesteps,
        "whole": is_whole(model) and is_whole(again),
    }


def streams(seed, **_):
    """10,000 streams whose rewards come 10,000 steps late. With every tenth step comes one that is never finished."""
    model, rng = (
        AxiomDQN.from_spaces("MlpPolicy", Box(-1, 1, (4,)), Discrete(3), train_freq=100),
        np.random.default_rng(seed),
    )
    seen, sizes = rng.uniform(-1, 1, (1009, 4)).astype(np.float32), []
    with warnings.catch_warnings(record=True) as told, model.live(steps=10**6) as agent:
        for step in range(10**6 + 10_000):
            if step >= 10_000:
                agent.observe(rng.random(), terminated=rng.random() < 0.05 or step >= 10**6, stream=step % 10_000)
            if step < 10**6:
                agent.act(seen[step % 1009], step % 10_000)
            if step % 10 == 0:
                agent.act(seen[0], f"visitor {step}")
            if step % 100_000 == 0:
                sizes.append(
                    [round(x.memory_info().rss / 1e6) for x in (psutil.Process(), *psutil.Process().children())]
                )
    yield {"steps": model.num_timesteps, "mb_caller_learner": sizes, "told": [str(x.message)[:60] for x in told]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["rig", "parity", "kills", "disk", "streams"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--callers", type=int, default=15)
    parser.add_argument("--ticks", type=int, default=10_000)
    parser.add_argument(
        "--defaults", dest="is_default", action="store_true", help="on the rig, with a reward of -|error|"
    )
    parser.add_argument("--results", type=Path, default=RESULTS)
    arguments = vars(parser.parse_args())
    command, results = arguments.pop("command"), arguments.pop("results")
    th.set_num_threads(1)
    for row in globals()[command](**arguments):
        print(line := json.dumps({"command": command, **row}), flush=True)
        with results.open("a") as file:
            print(line, file=file)
