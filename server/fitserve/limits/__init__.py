"""Bounds the memory and the time that a request takes before and after the engine."""
