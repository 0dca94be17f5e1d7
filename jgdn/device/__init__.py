"""What runs on the device: the programs of a step, their arrays, and the runner that launches them."""
