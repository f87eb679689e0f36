"""The one generation path: prompts in, deltas out. A protocol only translates at either end."""
