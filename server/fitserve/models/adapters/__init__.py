"""From what `--lora` names to an adapter's GGUF."""
