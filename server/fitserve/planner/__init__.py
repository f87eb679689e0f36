"""From a machine and a model to a plan, and supervision of the server."""
