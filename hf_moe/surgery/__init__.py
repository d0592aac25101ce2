"""Making one kind of model from another: convert, merge and export."""
