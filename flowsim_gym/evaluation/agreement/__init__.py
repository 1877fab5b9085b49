"""How far predicted latents can be trusted: on the log, off it, and in closed loop."""
