"""From a request's `structured_outputs` to a grammar that is safe to hand to a rank."""
