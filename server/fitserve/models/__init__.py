"""From a model reference to local GGUF files."""
