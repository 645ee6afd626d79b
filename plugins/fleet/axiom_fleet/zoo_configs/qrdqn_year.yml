# With the year observed, the last one terminates: there is no need to discount, and late works can be left undone.
BridgeFleet-v0:
  n_timesteps: 1_200_000
  n_envs: 24
  env_kwargs:
    observe_year: true
  policy: MultiInputPolicy
  gamma: 1.0
  batch_size: 64
  target_update_interval: 7200
  exploration_final_eps: 0.2
  policy_kwargs:
    shared_components: true
    net_arch: [32]
  monitor_kwargs:
    info_keywords: [episode_cost]
  callback:
    - axiom_fleet.history.ScoreCallback:
        interval: 60_000
