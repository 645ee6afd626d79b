"""Learning inside the user's own loop, behind ``model.live()``. The learner's process starts here, so this imports nothing."""
