ArticleExtraction-v0:
  n_timesteps: 30_000
  policy: MlpPolicy
  gamma: 0.95
  max_grad_norm: 1.0
  policy_kwargs:
    net_arch: [512, 256, 128]
    head_arch: [64]
    layer_norm: true
    dropout: 0.1
    optimizer_class: torch.optim.AdamW
    optimizer_kwargs:
      weight_decay: 1.0e-4
