# The configuration of markov-dqn-v09-quantile: a head for each bridge, 31 million weights.
# That project ran its four envs in subprocesses: add --vec-env subproc.
# On a CPU, add -params mixed_precision:False: one without bfloat16 emulates it, many times slower.
BridgeFleet-v0:
  n_timesteps: 750_000
  n_envs: 4
  policy: MlpPolicy
  learning_rate: 1.5e-3
  gamma: 0.95
  buffer_size: 10_000
  batch_size: 64
  target_update_interval: 500
  max_grad_norm: 1.0
  kappa: 1.0
  double: true
  dueling: true
  noisy: true
  per: true
  n_steps: 3
  mixed_precision: true
  policy_kwargs:
    net_arch: [512, 256]
    plain: true
    head_arch: [128]
    n_quantiles: 200
    optimizer_class: torch.optim.AdamW
    optimizer_kwargs:
      weight_decay: 1.0e-5
  monitor_kwargs:
    info_keywords: [episode_cost]
  callback:
    - axiom_fleet.history.ScoreCallback:
        interval: 10_000
