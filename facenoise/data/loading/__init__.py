"""Turns sample ids into batches of network inputs on the device."""
