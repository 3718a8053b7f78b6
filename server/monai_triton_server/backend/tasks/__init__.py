"""What each kind of model does with its requests."""
