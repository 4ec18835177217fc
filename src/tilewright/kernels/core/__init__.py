"""What every kernel family implements and gives to planning: an `Algorithm`, which proposes `Plan`s of steps."""
