"""Fine-tuning of chosen heads, and the baselines that it is compared with."""
