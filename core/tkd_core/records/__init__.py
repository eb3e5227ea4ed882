"""Tuning logs: files of programs with their measured times."""
