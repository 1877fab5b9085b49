"""The search for scenes in which a planner crashes, by its own fault, and a good driver would not."""
