from sb3_axiom.offline import behaviour, candidates, fqe, refining


def hurry(monkeypatch):
    """Let ``fit`` and ``estimate`` go through every step, with too few updates to learn anything."""
    for module in (behaviour, candidates, fqe, refining):
        monkeypatch.setattr(module, "MAX_UPDATES", 10)
    monkeypatch.setattr(candidates, "RECIPES", candidates.RECIPES[:2])
