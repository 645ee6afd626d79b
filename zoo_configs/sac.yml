# The defaults with RL Zoo's budgets, and little else: these blocks are not tuned for each task.
default: &default
  n_timesteps: !!float 1e5
  policy: MultiInputPolicy

Pendulum-v1:
  <<: *default
  n_timesteps: 20000

# Without demonstrations, only noise that keeps its direction for a while finds the flag.
MountainCarContinuous-v0:
  <<: *default
  n_timesteps: 50000
  noise_type: ornstein-uhlenbeck
  noise_std: 0.5
