# docs/benchmarks.md measures the block of each task.
default: &default
  n_timesteps: !!float 1e5
  policy: MultiInputPolicy

# The settings of dqn.yml, with 32 quantiles.
CartPole-v1: &small
  <<: *default
  n_timesteps: !!float 5e4
  gamma: 0.99
  n_steps: 3
  learning_rate: lin_2e-3
  train_freq: 4
  exploration_fraction: 0.1
  exploration_final_eps: 0.05
  policy_kwargs: "dict(net_arch=[64, 64], plain=True, layer_norm=True, n_quantiles=32)"

MountainCar-v0:
  <<: *small
  n_timesteps: !!float 1.2e5
  noisy: true
  exploration_initial_eps: 0.0
  exploration_final_eps: 0.0
