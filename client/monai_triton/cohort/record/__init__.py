"""The last step: the records of a results folder, and the table and the page made from them."""
