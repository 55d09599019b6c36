"""What `schedconv.ndimage`, `schedconv.signal` and `schedconv.nn` are made of. Only those three are public."""
