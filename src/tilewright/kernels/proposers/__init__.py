"""Ways to build plans around a main kernel, out of the passes. Each kernel names those that suit it."""
