"""What every part uses: errors, the declaration of a method, heatmaps and random numbers."""
