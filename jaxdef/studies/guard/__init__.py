"""`jaxdef guard`: `fitting` makes the guard, `measuring` tests it, and `report` describes it."""
