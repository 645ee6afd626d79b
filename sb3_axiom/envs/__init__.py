"""The way from a user's environment to the VecEnv that a model trains on."""
