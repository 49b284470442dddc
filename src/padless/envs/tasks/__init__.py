"""The built-in environments. Each is a file as a user would write it, on the standard library alone."""
