"""`Auto`: probe the model, plan the attacks, and run the plan."""
