"""The public operations. Each checks its arguments, describes a problem, plans it and runs it."""
