"""Running explainers and metrics over samples."""
