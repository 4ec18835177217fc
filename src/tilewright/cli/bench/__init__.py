"""`tilewright bench`: our calls and whole models, timed beside PyTorch's."""
