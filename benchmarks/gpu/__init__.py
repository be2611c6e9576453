"""`make gpu`: checks the GPU code against transformers, runs the commands on the device, and measures speed."""
