"""The public operations, as users call them. Each gathers its arguments into a request, and dispatches that."""
