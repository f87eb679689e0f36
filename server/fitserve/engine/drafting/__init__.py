"""Runs a draft model, or a model's own heads, ahead of each step where that pays."""
