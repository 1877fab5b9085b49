"""Times every interface, beside the bare networks and the peers that are installed."""
