# The defaults with RL Zoo's budgets, and little else: these blocks are not tuned for each task.
default: &default
  n_timesteps: !!float 1e5
  policy: MlpPolicy

CartPole-v1:
  <<: *default
  n_timesteps: !!float 5e4
  n_steps: 3
  policy_kwargs: "dict(net_arch=[64, 64])"

Acrobot-v1: &three_steps
  <<: *default
  n_steps: 3

LunarLander-v3: *three_steps

MountainCar-v0:
  <<: *three_steps
  n_timesteps: !!float 1.2e5

MiniGrid-Empty-Random-6x6-v0:
  <<: *default
  policy: MultiInputPolicy
  env_wrapper:
    - gymnasium.wrappers.FilterObservation:
        filter_keys: [image, direction]

MinAtar/Breakout-v1:
  n_timesteps: !!float 1e6
  policy: CnnPolicy
  n_steps: 3
  batch_size: 32
  learning_starts: 5000
  target_update_interval: 1000

# The settings of Mnih et al. (2015), with 3-step returns.
atari:
  n_timesteps: !!float 1e7
  policy: CnnPolicy
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  learning_rate: !!float 1e-4
  buffer_size: 1000000
  learning_starts: 50000
  batch_size: 32
  train_freq: 4
  target_update_interval: 10000
  exploration_final_eps: 0.01
  n_steps: 3
  td_loss: huber
