"""From a conversation to a prompt's tokens, through the model's chat template."""
