"""Scheduling and the engine thread. Knows no HTTP, chat or ctypes."""
