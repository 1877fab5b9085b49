"""The symbolic simulator: tracker, traffic, checks and the expert. It knows nothing of latents."""
