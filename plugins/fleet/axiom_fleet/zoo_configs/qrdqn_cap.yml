# At most 15,000 k$ a year. The env refuses more, and the budget keeps the policy within it.
BridgeFleet-v0:
  n_timesteps: 100_000
  env_kwargs:
    cap: 15_000
  policy: MlpPolicy
  budget:
    costs: [0, 2279.69, 1018.62, 766.76, 1005.71, 3126.26]
    limit: 15_000
  policy_kwargs:
    shared_components: true
  monitor_kwargs:
    info_keywords: [episode_cost]
  callback:
    - axiom_fleet.history.ScoreCallback:
        interval: 5000
