"""Parts of the portable mainloop: loaders by threads, and GEMM on any warp-level instruction."""
