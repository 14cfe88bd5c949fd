"""The parts of benchmark/speed.py."""
