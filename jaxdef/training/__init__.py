"""One training loop, and the learners that it takes."""
