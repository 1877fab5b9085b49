"""The batched engine, its rewards, and the Gymnasium faces on it."""
