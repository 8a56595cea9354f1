"""Whether a layout gives the run of one device."""
