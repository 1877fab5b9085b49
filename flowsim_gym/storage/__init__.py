"""Scenes and latents on disk."""
