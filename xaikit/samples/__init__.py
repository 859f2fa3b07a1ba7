"""Images with their labels and ground truth, and the files that they come from."""
