"""What sequences keep between steps: pages of K/V, recurrent state, and their reuse."""
