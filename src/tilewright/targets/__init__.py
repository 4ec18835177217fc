"""For each vendor: facts about its chips, its instructions, its compiler and its driver."""

from tilewright.targets.chip import H100, Chip, named_chip

__all__ = ["H100", "Chip", "named_chip"]
