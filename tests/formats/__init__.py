"""What the releases stored and computed, which later code must still open and compute.

Each release has a folder, named after its commit. `write.py` says how the data were made.
"""
