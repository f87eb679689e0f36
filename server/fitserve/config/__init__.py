"""What the user asked for: flags, the environment and models.yaml."""
