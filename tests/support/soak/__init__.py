"""The crossed soak: every kind of cache with every feature, each reply held against its request alone."""
