"""The keys that each config file may hold. A key is used, known to change nothing, or refused by name."""
