Dispatch-v0: &queue
  n_timesteps: 40000
  policy: MlpPolicy
  choose_from: obs
Setups-v0: *queue
Courier-v0:
  n_timesteps: 40000
  policy: MultiInputPolicy
  choose_from: offers
Knapsack-v0:
  n_timesteps: 40000
  policy: MultiInputPolicy
  choose_from: items
