"""The parts of `make bench`. Each gives one or more tables of docs/reference/performance.md."""
