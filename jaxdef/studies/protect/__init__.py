"""`jaxdef protect`: `study` builds and attacks a user's defense, and `report` tells the result."""
