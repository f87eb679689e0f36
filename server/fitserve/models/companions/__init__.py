"""The GGUF files that publishers keep beside a model: its projector and its MTP heads."""
