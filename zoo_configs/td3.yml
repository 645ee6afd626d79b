# The defaults with RL Zoo's budgets, and little else: these blocks are not tuned for each task.
default: &default
  n_timesteps: !!float 1e5
  policy: MultiInputPolicy

Pendulum-v1:
  <<: *default
  n_timesteps: 20000

LunarLanderContinuous-v3:
  <<: *default
  n_timesteps: !!float 3e5
  learning_starts: 10000

# Without demonstrations, only noise that keeps its direction for a while finds the flag.
MountainCarContinuous-v0:
  <<: *default
  noise_type: ornstein-uhlenbeck
  noise_std: 0.5
