"""The GGUF files that publishers keep beside a model: projectors, drafters, importance matrices."""
