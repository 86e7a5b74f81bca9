"""The layout of the parameters, the order of the collectives, and their costs. It is all plain data."""
