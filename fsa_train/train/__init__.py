"""The training loop, the gradient and GMM trainers, checkpoints and training curves."""
