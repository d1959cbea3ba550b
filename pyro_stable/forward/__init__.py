"""Running a model and guide in a way that can be taken back."""
