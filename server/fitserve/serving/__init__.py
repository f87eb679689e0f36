"""The server's parts joined into one application, and the registry of loaded models."""
