"""Studies of many runs: sweeps, searches for settings, and reports."""
