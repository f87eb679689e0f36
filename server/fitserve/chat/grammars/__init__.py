"""Structured output: grammars for llguidance, and the process that tries them first."""
