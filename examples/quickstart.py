"""Train CartPole from its zoo config, evaluate the model, export it, and play an episode from the ONNX file."""

import gymnasium as gym
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_axiom import export_onnx
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.zoo import Experiment, load_trained, train

# sb3-axiom train --algo dqn --env CartPole-v1 --seed 0 --eval-freq 5000 -P
experiment = Experiment.from_config("dqn", "CartPole-v1", seed=0, eval_freq=5000)
run = train(experiment, "logs", progress=True)

best = load_trained(run.folder, best=True)
mean, std = evaluate_policy(best.model, best.make_env(seed=0), n_eval_episodes=10)
print(f"The best model returns {mean:.0f} +/- {std:.0f} over 10 episodes; 500 is the most there is.")

path = run.folder / "best.onnx"
export_onnx(best.model, path)

# From here on, only NumPy and onnxruntime are needed to act.
policy, env = OnnxPolicy(path), gym.make("CartPole-v1")
observation, _ = env.reset(seed=1)
total, done = 0.0, False
while not done:
    action, _ = policy.predict(observation)
    observation, reward, terminated, truncated, _ = env.step(action)
    total, done = total + float(reward), terminated or truncated
print(f"One episode from {path} returns {total:.0f}.")
