TrapPuzzle-v0:
  n_timesteps: 30000
  policy: MultiInputPolicy
  # The solver's shortest solution, loaded by this plugin.
  demos: traplab:TrapPuzzle-v0
  traps: {counters: [proxy_claim_count]}
  trap_aware: true
  trap_penalty: 4.0
  buffer_size: 30000
  target_update_interval: 250
  exploration_initial_eps: 0.2
  exploration_final_eps: 0.02
  exploration_fraction: 0.3
  policy_kwargs:
    net_arch: [64, 64]
    scalar_keys: [proxy_attempt_count, proxy_claim_count]

PlantWatering-v0:
  n_timesteps: 30000
  policy: MultiInputPolicy
  traps: {info: is_trap}
  trap_aware: true
  trap_penalty: 0.6
  gamma: 0.95
  buffer_size: 30000
  target_update_interval: 250
  exploration_final_eps: 0.05
  exploration_fraction: 0.5
  policy_kwargs:
    net_arch: [64, 64]
