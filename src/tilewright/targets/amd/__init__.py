"""AMD's CDNA chips. These kernels have been compiled and emulated, but no card has run them."""
