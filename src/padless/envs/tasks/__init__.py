"""The built-in environments. Each is written like a user's file, and imports only the standard library."""
