"""A results folder under review, apart from how the page is served."""
