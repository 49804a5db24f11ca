"""From a circuit to a mechanism: where each node acts, what it reads, and what it writes."""
