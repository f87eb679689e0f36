"""What the engine computes with: one class for each kind of model."""
