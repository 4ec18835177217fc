"""From a described call to its result: prepared once for each shape, then run by a kernel or on the host."""
