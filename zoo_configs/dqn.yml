# docs/benchmarks.md measures the blocks for CartPole and MountainCar.
default: &default
  n_timesteps: !!float 1e5
  policy: MultiInputPolicy

# Where a step of the env is cheap, a small network, few updates and brief exploration get there soonest.
CartPole-v1: &small
  <<: *default
  n_timesteps: !!float 5e4
  gamma: 0.99
  n_steps: 3
  learning_rate: lin_2e-3
  train_freq: 4
  exploration_fraction: 0.1
  exploration_final_eps: 0.05
  policy_kwargs: "dict(net_arch=[64, 64], plain=True, layer_norm=True)"

# Noise on the weights finds the flag sooner than random actions do.
MountainCar-v0:
  <<: *small
  n_timesteps: !!float 1.2e5
  noisy: true
  exploration_initial_eps: 0.0
  exploration_final_eps: 0.0

MiniGrid-Empty-Random-6x6-v0:
  <<: *default
  env_wrapper:
    - gymnasium.wrappers.FilterObservation:
        filter_keys: [image, direction]

MinAtar/Breakout-v1:
  n_timesteps: !!float 5e5
  policy: CnnPolicy
  batch_size: 32
  train_freq: 4
  learning_starts: 5000
  target_update_interval: 1000
  exploration_fraction: 0.1
  exploration_final_eps: 0.02

# The settings of Mnih et al. (2015), with 3-step returns.
atari:
  n_timesteps: !!float 1e7
  policy: CnnPolicy
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  learning_rate: !!float 1e-4
  gamma: 0.99
  n_steps: 3
  buffer_size: 1000000
  learning_starts: 50000
  batch_size: 32
  train_freq: 4
  target_update_interval: 10000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
  td_loss: huber
