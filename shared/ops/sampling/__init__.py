"""From logits to tokens and log-probabilities: the interface, and what its backends share."""
