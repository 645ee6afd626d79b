"""``report.html``: one file that opens offline, for a reader who runs the plant and does not program."""

from sb3_axiom.offline.report.page import render

__all__ = ["render"]
