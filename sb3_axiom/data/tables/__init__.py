"""Reading a table with one row a step, as spreadsheets and plants export it."""

from sb3_axiom import moved

__getattr__ = moved.getter(__name__)
