"""The parts that an algorithm is made of: its config and progress, the collector, and the updater with its phases."""
