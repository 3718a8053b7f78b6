"""What the review page shows of a results folder, and the verdicts it stores. It has no HTTP."""
