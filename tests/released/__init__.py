"""What release 0.1.0 did, which later code must still do. `write.py` says how it was recorded."""
