# The defaults with RL Zoo's budgets, and little else: these blocks are not tuned for each task.
default: &default
  n_timesteps: !!float 1e5
  policy: MlpPolicy

CartPole-v1:
  <<: *default
  n_timesteps: !!float 5e4
  policy_kwargs: "dict(n_quantiles=32)"

Acrobot-v1: *default

LunarLander-v3: *default

MountainCar-v0:
  <<: *default
  n_timesteps: !!float 1.2e5
