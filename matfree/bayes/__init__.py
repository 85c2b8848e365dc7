"""The linear-Gaussian inverse problem and the questions that it answers."""
