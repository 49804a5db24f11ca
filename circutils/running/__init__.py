"""The command line: grids of notebook runs through papermill, and their gallery."""
