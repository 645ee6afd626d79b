"""One file for each algorithm: its signature and its maths. ``base`` has the public calls that all of them share."""
