"""Trains any model on any mesh. It knows no layer, data set or objective."""
