"""Tests of what an estimate assumes, and what is done where one fails. ``docs/offline.md`` describes each."""

from sb3_axiom.offline.assumptions.audit import Audit

__all__ = ["Audit"]
