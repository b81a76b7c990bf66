"""From sampled tokens to replies: text, stop rules and log-probabilities."""
