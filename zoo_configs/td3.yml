# docs/benchmarks.md measures the block for Pendulum. The others are the defaults, with RL Zoo's budgets.
default: &default
  n_timesteps: !!float 1e5
  policy: MultiInputPolicy

Pendulum-v1:
  <<: *default
  n_timesteps: 20000
  learning_rate: lin_3e-3
  learning_starts: 100
  tau: 0.02
  n_steps: 1
  policy_delay: 2
  target_policy_noise: 0.2
  preactivation_penalty: 0.0
  policy_kwargs: "dict(net_arch=[128, 128], plain=True)"

LunarLanderContinuous-v3:
  <<: *default
  n_timesteps: !!float 3e5
  learning_starts: 10000

# Without demonstrations, only noise that keeps its direction for a while finds the flag.
MountainCarContinuous-v0:
  <<: *default
  noise_type: ornstein-uhlenbeck
  noise_std: 0.5
