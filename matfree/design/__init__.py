"""The decisions that the Bayes risk is for: where to measure, and how much to regularize."""
