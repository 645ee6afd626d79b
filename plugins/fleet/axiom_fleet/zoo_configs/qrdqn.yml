BridgeFleet-v0:
  n_timesteps: 30_000
  # With observe_year the observation is a Dict: use MultiInputPolicy.
  policy: MlpPolicy
  learning_rate: lin_3e-3
  gamma: 0.95
  reward_scale: auto
  noisy: false
  per: false
  n_steps: 1
  exploration_fraction: 0.5
  exploration_final_eps: 0.1
  policy_kwargs:
    shared_components: true
    net_arch: [16]
    n_quantiles: 16
  monitor_kwargs:
    info_keywords: [episode_cost]
  callback: axiom_fleet.history.ScoreCallback
