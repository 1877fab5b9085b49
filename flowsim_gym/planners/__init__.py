"""The Planner interface, and the planners that come with the package."""
