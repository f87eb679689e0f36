"""Importing safetensors checkpoints, without torch."""
