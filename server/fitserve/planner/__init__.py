"""Chooses llama.cpp's settings for a model on a machine. Only `sizer` and `calibration` do any I/O."""
