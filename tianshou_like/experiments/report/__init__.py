"""Curves, tables and statistics from run directories. Nothing here imports torch."""
