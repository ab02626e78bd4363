"""Devices: where a tensor lies, where an op runs, and what happens when the two differ."""
