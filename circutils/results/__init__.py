"""What methods return, each with its own drawing and storing."""
