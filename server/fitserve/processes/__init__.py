"""The launcher, which supervises the server process, and that process's own loop."""
