"""The prompt cache on disk: a prompt's cells in blocks, each under a name that covers all tokens up to it."""
