"""From sample ids to batches of network inputs on the device."""
