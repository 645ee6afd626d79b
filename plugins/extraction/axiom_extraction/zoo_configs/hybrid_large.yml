ArticleExtraction-v0:
  n_timesteps: 20_000
  policy: MlpPolicy
  demos: extraction:ArticleExtraction-v0
  gamma: 0.95
  n_steps: 1
  learning_rate: lin_1e-3_to_1e-4
  batch_size: 64
  train_freq: 4
  normalize_obs: false
  max_grad_norm: 1.0
  policy_kwargs:
    net_arch: [512, 256, 128]
    head_arch: [64]
    layer_norm: true
    dropout: 0.1
    optimizer_class: torch.optim.AdamW
    optimizer_kwargs:
      weight_decay: 1.0e-4
