"""What every training run shares: the loop, the optimisers and checkpoints."""
