"""One log with its map and route, how it is built and checked, and the windows that episodes play in."""
