"""What an operation is, how a call of one is checked and described, and how it is executed."""
