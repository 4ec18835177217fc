"""Parts of the direct kernels, which have no mainloop over channels: a block takes one box of the output."""
