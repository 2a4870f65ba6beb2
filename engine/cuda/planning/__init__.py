"""From a fused graph to its launches and their memory. Nothing here needs a device."""
