default:
  n_timesteps: !!float 1e5
  policy: MultiInputPolicy

# pip install hybrid-platform, and add --gym-packages gym_platform.
Platform-v0:
  n_timesteps: 30000
  policy: MultiInputPolicy
