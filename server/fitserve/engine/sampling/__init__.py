"""From logits to tokens: the sampler, and the verification of drafts."""
