ArticleExtraction-v0:
  n_timesteps: 30_000
  policy: MlpPolicy
  # Only the last extraction counts towards the return. A strong discount makes the earlier ones worth getting right.
  gamma: 0.7
  n_steps: 1
  learning_rate: 1.0e-3
  batch_size: 128
  learning_starts: 2000
  policy_kwargs:
    net_arch: [128, 128]
