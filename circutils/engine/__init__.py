"""From text to a number: tokens, a batch, a run under a plan, and a metric."""
