"""Our operations on a DTensor that is sharded by sample, or along one spatial axis, or both."""
