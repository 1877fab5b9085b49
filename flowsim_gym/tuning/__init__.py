"""What programs that fine-tune a planner share."""
