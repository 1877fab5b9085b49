"""Back ends that run frozen networks quickly."""
