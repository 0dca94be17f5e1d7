"""Several engines behind one address, on Ray Serve. Nothing outside this package imports ray."""
