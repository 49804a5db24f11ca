"""Files and tables. Nothing here imports torch."""
