"""A model as the user gives it, and the working copy on which the kit computes."""
