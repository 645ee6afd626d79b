# The defaults serve these tasks, so a block gives little more than RL Zoo's budget.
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
