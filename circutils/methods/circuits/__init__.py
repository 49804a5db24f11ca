"""Run circuits of edges or of neurons, and measure them."""
