# docs/traps.md measures both configs.
TrapPuzzle-v0:
  <<: &small
    n_timesteps: 30000
    policy: MultiInputPolicy
    learning_rate: lin_5e-4
    buffer_size: 30000
    batch_size: 32
    train_freq: 2
    n_steps: 1
    target_update_interval: 250
    noisy: false
    per: true
    trap_aware: true
  # The solver's shortest solution, loaded by this plugin.
  demos: traplab:TrapPuzzle-v0
  traps: {counters: [proxy_claim_count]}
  trap_penalty: 4.0
  gamma: 0.99
  exploration_initial_eps: 0.2
  exploration_final_eps: 0.02
  exploration_fraction: 0.3
  policy_kwargs:
    plain: true
    net_arch: [64, 64]
    scalar_keys: [proxy_attempt_count, proxy_claim_count]

PlantWatering-v0:
  <<: *small
  traps: {info: is_trap}
  trap_penalty: 0.6
  gamma: 0.95
  exploration_initial_eps: 1.0
  exploration_final_eps: 0.05
  exploration_fraction: 0.5
  policy_kwargs:
    plain: true
    net_arch: [64, 64]
