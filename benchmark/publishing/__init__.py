"""The parts of docs/benchmark.md that publish.py writes."""
