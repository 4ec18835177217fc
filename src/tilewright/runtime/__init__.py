"""Arrays, allocation, streams, the binary cache, and launching on a GPU or in the emulator."""
