"""The batched engine, its rewards, and its Gymnasium and PettingZoo adapters."""
