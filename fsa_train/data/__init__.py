"""The input of a scorer: features, the feature store, augmentation and batches."""
