"""From a request's `structured_outputs` and tools to a grammar that is safe to hand to a rank."""
