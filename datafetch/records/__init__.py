"""Records, and the budgeted store that holds them."""
