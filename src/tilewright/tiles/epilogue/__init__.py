"""From accumulators to global memory: the epilogue function, stores by threads, and the slow path for NaN."""
