"""Predicting latents: conditions, predictors, anchor protocols and training."""
