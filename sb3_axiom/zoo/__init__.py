"""Zoo configs, runs, tuning and plots: what the ``sb3-axiom`` command is made of.

``experiment.Experiment`` reads a config, ``training.train`` runs it in a ``runs.Run`` folder, and
``trained.load_trained`` brings back the model and its evaluation env. Nothing is imported here, so that reading a
config file does not load torch.
"""
