"""Finding the hidden layers of a user's model."""
