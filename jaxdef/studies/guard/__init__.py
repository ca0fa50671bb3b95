"""`jaxdef guard`: `fitting` makes the guard, `measuring` tests it, and `report` shows the result."""
