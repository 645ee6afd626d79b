# docs/benchmarks.md measures the block for Pendulum. The others are the defaults, with RL Zoo's budgets.
default: &default
  n_timesteps: !!float 1e5
  policy: MultiInputPolicy

Pendulum-v1:
  <<: *default
  n_timesteps: 20000
  learning_rate: lin_3e-3
  batch_size: 128
  tau: 0.02
  policy_kwargs: "dict(net_arch=[128, 128])"

LunarLanderContinuous-v3:
  <<: *default
  n_timesteps: !!float 3e5
  learning_starts: 10000

# Without demonstrations, only noise that keeps its direction for a while finds the flag.
MountainCarContinuous-v0:
  <<: *default
  noise_type: ornstein-uhlenbeck
  noise_std: 0.5
