"""Chooses llama.cpp's settings for a model on a machine. A pure function: it does no I/O."""
