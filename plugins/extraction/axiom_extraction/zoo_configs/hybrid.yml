ArticleExtraction-v0:
  n_timesteps: 20_000
  policy: MlpPolicy
  demos: extraction:ArticleExtraction-v0
  # Only the last extraction counts towards the return. A strong discount makes the earlier ones worth getting right.
  gamma: 0.7
  n_steps: 1
  learning_rate: lin_1e-3_to_1e-4
  batch_size: 64
  train_freq: 4
  # Every feature lies in [-1, 1] already.
  normalize_obs: false
  policy_kwargs:
    net_arch: [64, 64]
