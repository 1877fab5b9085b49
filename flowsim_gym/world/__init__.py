"""The built-in world: a scene generator and a sensor model."""
