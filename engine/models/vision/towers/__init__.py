"""One file for each family of vision towers, which calls its class TOWER."""
